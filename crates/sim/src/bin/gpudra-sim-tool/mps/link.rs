//! A connection to the control daemon's socket, which carries whole messages.
//!
//! A server speaks as driver 535's does, so the real daemon takes it for its own. The front end's messages are ours.

use std::{
    env,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub(super) const SOCKET: &str = "control";
const GREETING: &[u8] = b"OUTBHELL\0";
const CREDENTIALS: &[u8] = b"OUTBCRED\0";
/// The daemon's request that a server end.
const SHUT_DOWN: [u8; 4] = 5_u32.to_le_bytes();
const MAX_MESSAGE: usize = 4096;

/// What the other end says it is, after the greeting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Peer {
    ReadyServer = 1,
    FrontEnd = 4,
    FailedServer = 10,
}

pub(super) struct Link(UnixStream);

impl Link {
    pub(super) fn connect(pipes: &Path, peer: Peer) -> io::Result<Self> {
        let mut link = Self::greet(pipes)?;
        link.introduce(peer)?;
        Ok(link)
    }

    /// Connects. The daemon does nothing else until [`Link::introduce`] follows.
    pub(super) fn greet(pipes: &Path) -> io::Result<Self> {
        let socket = socket()?;
        with_address(pipes, SOCKET, |address| net::connect(&socket, address))?;
        let mut link = Self(socket.into());
        link.receive()?;
        link.0.write_all(CREDENTIALS)?;
        Ok(link)
    }

    pub(super) fn introduce(&mut self, peer: Peer) -> io::Result<()> {
        self.0.write_all(&(peer as u32).to_le_bytes())?;
        if peer == Peer::ReadyServer {
            // The real daemon waits for one more message from a server, which hands over none of its files here.
            self.0.write_all(&[0; 8])?;
        }
        Ok(())
    }

    /// The daemon's side of [`Link::connect`].
    pub(super) fn welcome(stream: UnixStream) -> io::Result<(Self, Peer)> {
        let mut link = Self(stream);
        link.0.write_all(GREETING)?;
        link.receive()?;
        let kind = link.receive()?;
        let mut peers = [Peer::ReadyServer, Peer::FrontEnd, Peer::FailedServer].into_iter();
        let peer = peers.find(|&peer| kind == (peer as u32).to_le_bytes()).ok_or(io::ErrorKind::InvalidData)?;
        Ok((link, peer))
    }

    /// Gives the daemon's answer to a command, and the front end's exit code.
    pub(super) fn ask(&mut self, command: &str) -> io::Result<(String, u8)> {
        self.0.write_all(format!("{command}\n").as_bytes())?;
        let reply = self.receive()?;
        Ok((String::from_utf8_lossy(&reply[1..]).into_owned(), reply[0]))
    }

    pub(super) fn next_command(&mut self) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.receive()?).trim_end().to_owned())
    }

    pub(super) fn answer(&mut self, text: &str, code: u8) -> io::Result<()> {
        self.0.write_all(&[&[code], text.as_bytes()].concat())
    }

    pub(super) fn ask_to_shut_down(&mut self) -> io::Result<()> {
        self.0.write_all(&SHUT_DOWN)
    }

    /// Passes over the settings that the real daemon sends first. It fails if the daemon has gone.
    pub(super) fn wait_for_shutdown(&mut self) -> io::Result<()> {
        while self.receive()? != SHUT_DOWN {}
        Ok(())
    }

    /// A message is never empty.
    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut message = [0; MAX_MESSAGE];
        match self.0.read(&mut message)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            size => Ok(message[..size].to_vec()),
        }
    }
}

pub(super) fn listen(pipes: &Path, name: &str) -> io::Result<UnixListener> {
    let socket = socket()?;
    with_address(pipes, name, |address| net::bind(&socket, address))?;
    net::listen(&socket, 16)?;
    Ok(socket.into())
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// A socket's path has 107 bytes at most, and a simulated machine's folder may lie at any depth.
fn with_address(
    dir: &Path,
    name: &str,
    call: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<()> {
    let dir = File::open(dir)?;
    Ok(call(&SocketAddrUnix::new(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()))?)?)
}

/// The folder that has the daemon's sockets.
pub(super) fn pipe_directory() -> PathBuf {
    env::var_os("CUDA_MPS_PIPE_DIRECTORY").map_or_else(|| "/tmp/nvidia-mps".into(), PathBuf::from)
}
