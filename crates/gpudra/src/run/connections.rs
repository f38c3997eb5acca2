//! Bounds the HTTP connections in such a way that one client cannot crowd out another.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::task::JoinHandle;

pub(super) const MAX_CONNECTIONS: usize = 64;

/// Oldest first.
#[derive(Default)]
pub(super) struct Connections(Vec<Connection>);

pub(super) struct Connection {
    pub(super) client: IpAddr,
    /// Set while it waits for gpudra, and not the other way round. Such a connection is never ended to make room.
    pub(super) is_protected: Arc<AtomicBool>,
    pub(super) task: JoinHandle<()>,
}

impl Connections {
    /// If that makes one too many, the client with the most connections loses its oldest.
    pub(super) fn add(&mut self, connection: Connection) {
        self.0.retain(|open| !open.task.is_finished());
        self.0.push(connection);
        if self.0.len() > MAX_CONNECTIONS
            && let Some(index) = self.next_to_end()
        {
            self.0.remove(index).task.abort();
        }
    }

    fn next_to_end(&self) -> Option<usize> {
        let unprotected = || self.0.iter().enumerate().filter(|(_, open)| !open.is_protected.load(Ordering::Relaxed));
        let count_of = |client| unprotected().filter(|(_, open)| open.client == client).count();
        // Of equals, `max_by_key` takes the last, so the oldest has to come last.
        unprotected().rev().max_by_key(|(_, open)| count_of(open.client)).map(|(index, _)| index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_ends_only_the_flooders_own_unprotected_connections() {
        let from = |host, is_protected| Connection {
            client: [10, 0, 0, host].into(),
            is_protected: Arc::new(AtomicBool::new(is_protected)),
            task: tokio::spawn(std::future::pending()),
        };
        let mut connections = Connections::default();
        let oldest = [from(1, false), from(2, true)];
        let ids = oldest.each_ref().map(|connection| connection.task.id());
        for connection in oldest.into_iter().chain((0..500).map(|_| from(2, false))) {
            connections.add(connection);
        }
        assert_eq!(connections.0.len(), MAX_CONNECTIONS);
        assert_eq!([0, 1].map(|index| connections.0[index].task.id()), ids);
    }
}
