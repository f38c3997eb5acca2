//! Which of a driver's files are there now. A runtime refuses to start a container if the source of one mount is gone,
//! as the socket of nvidia-persistenced is whenever that stops, and the next survey may be seconds away.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use gpudra_host::Host;
use gpudra_model::{Mount, Problem, Reason, lock};
use rustix::{
    fs::inotify::{self, CreateFlags, WatchFlags},
    io::ioctl_fionread,
};
use tokio::{net::unix::pipe, sync::Notify};

/// A container is of no use without it, so a prepare is better tried again.
const LIBCUDA: &str = "libcuda.so.1";
/// A file that is still open somewhere is not deleted when it is unlinked. Only its count of links changes.
const GOING: WatchFlags = WatchFlags::ATTRIB.union(WatchFlags::DELETE_SELF).union(WatchFlags::MOVE_SELF);

pub(crate) struct Presence {
    node: Host,
    /// Without it, a spec that is already written stays as it is until the next survey.
    watches: Option<OwnedFd>,
    /// It is held while events are read, and never while a file is looked at, which could hang.
    watched: Mutex<Watched>,
}

#[derive(Default)]
struct Watched {
    /// How often events have been read.
    reads: u64,
    /// The last list of which every file was there and watched, with the number of reads before that was checked.
    complete: Option<(Arc<[Mount]>, u64)>,
}

impl Presence {
    /// `host_mount` is where this process sees the node's `/`.
    pub(crate) fn new(host_mount: &Path) -> Self {
        let watches = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .inspect_err(|error| tracing::warn!("cannot watch the driver's files between surveys: {error}"));
        Self { node: Host::new("/", host_mount), watches: watches.ok(), watched: Mutex::default() }
    }

    /// Those of `files` that are there. Each is watched from now on.
    pub(super) fn of(&self, files: Arc<[Mount]>) -> Result<Arc<[Mount]>, Problem> {
        if self.is_known_to_be_there(&files) {
            return Ok(files);
        }
        let reads = lock(&self.watched).reads;
        // Most files are mounted under several names.
        let sources: BTreeSet<_> = files.iter().map(|file| file.host_path.as_os_str()).collect();
        let mut gone: Vec<_> = sources.into_iter().map(PathBuf::from).filter(|source| !self.watch(source)).collect();
        if gone.is_empty() {
            lock(&self.watched).complete = Some((Arc::clone(&files), reads));
        }
        gone.retain(|source| matches!(self.node.local(source).try_exists(), Ok(false)));
        if gone.is_empty() {
            return Ok(files);
        }
        let (lost, kept): (Vec<_>, Vec<_>) = files.iter().cloned().partition(|file| gone.contains(&file.host_path));
        match lost.iter().find(|file| file.container_path.ends_with(LIBCUDA)) {
            Some(file) => Err(Problem::new(Reason::LibraryMissing, format!("{} is gone", file.host_path.display()))),
            None => Ok(kept.into()),
        }
    }

    /// Gives whether that has worked, which shows that the file is there.
    fn watch(&self, source: &Path) -> bool {
        self.watches.as_ref().is_some_and(|watches| inotify::add_watch(watches, self.node.local(source), GOING).is_ok())
    }

    /// Whether all of `files` are watched, and no event has come since, whether it has been read or not.
    fn is_known_to_be_there(&self, files: &Arc<[Mount]>) -> bool {
        let watched = lock(&self.watched);
        watched.complete.as_ref().is_some_and(|(list, reads)| Arc::ptr_eq(list, files) && *reads == watched.reads)
            && self.watches.as_ref().is_some_and(|watches| ioctl_fionread(watches) == Ok(0))
    }

    /// Notifies `changes` each time that a watched file may have gone. It ends only if it cannot watch.
    pub(crate) async fn report_to(&self, changes: &Notify) {
        let Some(watches) = &self.watches else { return };
        let Err(error) = self.forward_events(watches, changes).await;
        tracing::warn!("cannot watch the driver's files between surveys: {error}");
    }

    async fn forward_events(&self, watches: &OwnedFd, changes: &Notify) -> io::Result<Infallible> {
        // An inotify instance is read as a pipe is.
        let reader = pipe::Receiver::from_owned_fd_unchecked(watches.try_clone()?)?;
        // Which file it was does not matter, since the next spec looks at all of them.
        let mut events = [0; 4096];
        loop {
            reader.readable().await?;
            let mut watched = lock(&self.watched);
            watched.reads += 1;
            match reader.try_read(&mut events) {
                Ok(_) => changes.notify_one(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_is_missed_as_soon_as_it_goes_and_found_as_soon_as_it_is_back() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("socket");
        let files: Arc<[Mount]> = [Mount { host_path: socket.clone(), container_path: "/run/socket".into() }].into();
        let presence = Presence::new(Path::new("/"));
        let count = || presence.of(Arc::clone(&files)).unwrap().len();
        for _ in 0..2 {
            fs::write(&socket, "").unwrap();
            assert_eq!([count(), count()], [1, 1]);
            fs::remove_file(&socket).unwrap();
            assert_eq!([count(), count()], [0, 0]);
        }
    }
}
