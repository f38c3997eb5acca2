//! The kernel's announcements of devices and modules. They can be dropped, so they only hasten a survey.

use std::{io, os::fd::OwnedFd};

use gpudra_model::{PciAddress, Signal};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, netlink},
};

const KERNEL_GROUP: u32 = 1;
const SUBSYSTEMS: [&str; 4] = ["pci", "drm", "kfd", "module"];

/// An event that may concern a GPU, with what it says about one that a survey would not show.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Uevent(pub Option<(PciAddress, Signal)>);

pub struct Uevents(OwnedFd);

impl Uevents {
    pub fn subscribe() -> io::Result<Self> {
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(netlink::KOBJECT_UEVENT),
        )?;
        net::bind(&socket, &netlink::SocketAddrNetlink::new(0, KERNEL_GROUP))?;
        Ok(Self(socket))
    }
}

impl Iterator for Uevents {
    type Item = Uevent;

    fn next(&mut self) -> Option<Uevent> {
        let mut buffer = [0; 8192];
        loop {
            match net::recv(&self.0, &mut buffer, RecvFlags::empty()) {
                Ok((length, _)) => match parse(&String::from_utf8_lossy(&buffer[..length])) {
                    Some(event) => return Some(event),
                    None => continue,
                },
                // Some were lost, and any of them may have mattered.
                Err(Errno::NOBUFS) => return Some(Uevent::default()),
                Err(Errno::INTR) => {}
                Err(_) => return None,
            }
        }
    }
}

fn parse(message: &str) -> Option<Uevent> {
    let field = |key: &str| message.split('\0').find_map(|field| field.strip_prefix(key)?.strip_prefix('='));
    let subsystem = field("SUBSYSTEM").filter(|subsystem| SUBSYSTEMS.contains(subsystem))?;
    let signal = match (field("WEDGED"), field("ACTION")) {
        // No recovery is needed after a reset that worked. amdgpu says nothing after one that failed.
        (Some("none"), _) => Some(Signal::Bound),
        (Some(_), _) => Some(Signal::Wedged),
        (_, Some("bind")) if subsystem == "pci" => Some(Signal::Bound),
        _ => None,
    };
    Some(Uevent(field("DEVPATH")?.rsplit('/').find_map(|part| part.parse().ok()).zip(signal)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wedge_that_needs_no_recovery_is_a_reset_that_worked() {
        let event = |fields: &str| {
            parse(
                &format!("DEVPATH=/devices/pci0000:00/0000:00:01.0/0000:03:00.0/drm/card1 {fields}").replace(' ', "\0"),
            )
        };
        let gpu = "03:00.0".parse().unwrap();
        assert_eq!(event("SUBSYSTEM=drm WEDGED=rebind,bus-reset"), Some(Uevent(Some((gpu, Signal::Wedged)))));
        assert_eq!(event("SUBSYSTEM=drm WEDGED=none"), Some(Uevent(Some((gpu, Signal::Bound)))));
        assert_eq!(event("SUBSYSTEM=net ACTION=add"), None);
    }
}
