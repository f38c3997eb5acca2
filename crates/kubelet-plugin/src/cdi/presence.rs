//! Which of a driver's files are there now. A runtime refuses to start a container if the source of one mount is gone,
//! as the socket of nvidia-persistenced is whenever that stops, and the next survey may be seconds away.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use gpudra_host::Host;
use gpudra_model::{Mount, Problem, Reason};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::{net::unix::pipe, sync::Notify};

/// A container is of no use without it, so a prepare is better tried again.
const LIBCUDA: &str = "libcuda.so.1";
/// A file that is still open somewhere is not deleted when it is unlinked. Only its count of links changes.
const GOING: WatchFlags = WatchFlags::ATTRIB.union(WatchFlags::DELETE_SELF).union(WatchFlags::MOVE_SELF);

pub(crate) struct Presence {
    node: Host,
    /// Without it, a spec that is already written stays as it is until the next survey.
    watches: Option<OwnedFd>,
}

impl Presence {
    /// `host_mount` is where this process sees the node's `/`.
    pub(crate) fn new(host_mount: &Path) -> Self {
        let watches = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .inspect_err(|error| tracing::warn!("cannot watch the driver's files between surveys: {error}"));
        Self { node: Host::new("/", host_mount), watches: watches.ok() }
    }

    /// Those of `files` that are there. Each is watched from now on.
    pub(super) fn of(&self, files: Arc<[Mount]>) -> Result<Arc<[Mount]>, Problem> {
        // Most files are mounted under several names.
        let sources: BTreeSet<_> = files.iter().map(|file| file.host_path.as_os_str()).collect();
        let gone: Vec<_> = sources.into_iter().map(PathBuf::from).filter(|source| self.is_gone(source)).collect();
        if gone.is_empty() {
            return Ok(files);
        }
        let (lost, kept): (Vec<_>, Vec<_>) = files.iter().cloned().partition(|file| gone.contains(&file.host_path));
        match lost.iter().find(|file| file.container_path.ends_with(LIBCUDA)) {
            Some(file) => Err(Problem::new(Reason::LibraryMissing, format!("{} is gone", file.host_path.display()))),
            None => Ok(kept.into()),
        }
    }

    fn is_gone(&self, source: &Path) -> bool {
        let path = self.node.local(source);
        let is_watched = self.watches.as_ref().is_some_and(|watches| inotify::add_watch(watches, &path, GOING).is_ok());
        !is_watched && matches!(path.try_exists(), Ok(false))
    }

    /// Notifies `changes` each time that a watched file may have gone. It ends only if it cannot watch.
    pub(crate) async fn report_to(&self, changes: &Notify) {
        let Some(watches) = &self.watches else { return };
        let Err(error) = forward_events(watches, changes).await;
        tracing::warn!("cannot watch the driver's files between surveys: {error}");
    }
}

async fn forward_events(watches: &OwnedFd, changes: &Notify) -> io::Result<Infallible> {
    // An inotify instance is read as a pipe is.
    let reader = pipe::Receiver::from_owned_fd_unchecked(watches.try_clone()?)?;
    // Which file it was does not matter, since writing a spec looks at all of them.
    let mut events = [0; 4096];
    loop {
        reader.readable().await?;
        match reader.try_read(&mut events) {
            Ok(_) => changes.notify_one(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
}
