//! Of the instances on a node, only the one that holds a lock writes to the API server.

use std::{
    fs::{self, File, TryLockError},
    io, mem,
    path::Path,
    thread,
    time::Duration,
};

use gpudra_model::{Problem, Reason};
use tokio::sync::watch;

const RETRY_PERIOD: Duration = Duration::from_millis(100);

/// Turns true when no older instance runs on this node. `problems` says why, while the lock cannot even be tried.
pub fn take_the_lead(state_dir: &Path, problems: watch::Sender<Vec<Problem>>) -> io::Result<watch::Receiver<bool>> {
    let dir = state_dir.join("locks/leader");
    let (lead, leading) = watch::channel(attempt(&dir, &problems));
    if !*leading.borrow() {
        if problems.borrow().is_empty() {
            tracing::info!("another instance leads on this node; this one answers the kubelet beside it once it works");
        }
        thread::Builder::new().name("lead".into()).spawn(move || {
            while !attempt(&dir, &problems) {
                thread::sleep(RETRY_PERIOD);
            }
            lead.send_replace(true);
        })?;
    }
    Ok(leading)
}

fn attempt(dir: &Path, problems: &watch::Sender<Vec<Problem>>) -> bool {
    let outcome = try_lock(dir);
    let current = match &outcome {
        Ok(_) => Vec::new(),
        Err(error) => vec![Problem::new(Reason::LockUnusable, format!("cannot lock {}: {error}", dir.display()))],
    };
    if *problems.borrow() != current {
        problems.send_replace(current);
    }
    outcome.unwrap_or(false)
}

/// False if another instance has the lock.
fn try_lock(dir: &Path) -> io::Result<bool> {
    fs::create_dir_all(dir)?;
    let lock = File::open(dir)?;
    match lock.try_lock() {
        Ok(()) => {
            // The lock ends with the process, however that ends.
            mem::forget(lock);
            Ok(true)
        }
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
