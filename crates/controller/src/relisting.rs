//! A watch that survives a restore of etcd.
//!
//! kube's watcher resumes from the last resource version that it saw. After a restore that version lies in the future.
//! The API server accepts the watch and stays silent until it gets there, so only a new list shows what has changed.

use std::{fmt::Debug, time::Duration};

use futures_util::{Stream, StreamExt, stream};
use kube::{
    Api, Resource,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::retry_delays;

/// A watch that fails sooner than this after its list is taken to be failing for good, and is retried ever more slowly.
const STEADY: Duration = Duration::from_secs(60);

/// Like kube's watcher, but it lists again after each failure of the watch, and whenever `stale` is sent to.
pub(crate) fn relisting_watcher<K>(
    api: Api<K>,
    config: watcher::Config,
    stale: watch::Receiver<()>,
) -> impl Stream<Item = watcher::Result<watcher::Event<K>>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut delays = retry_delays();
    let mut last_start: Option<Instant> = None;
    let pauses = std::iter::from_fn(move || {
        let now = Instant::now();
        match last_start.replace(now) {
            None => return Some(Duration::ZERO),
            Some(last) if now - last > STEADY => delays = retry_delays(),
            Some(_) => {}
        }
        delays.next()
    });
    stream::iter(pauses).then(sleep).flat_map(move |()| {
        let mut stale = stale.clone();
        stale.mark_unchanged();
        let is_stale = async move {
            if stale.changed().await.is_err() {
                std::future::pending().await
            }
        };
        until_watch_fails(watcher(api.clone(), config.clone()).default_backoff()).take_until(is_stale)
    })
}

/// Ends after passing on the failure. A list that fails does not end it, for the watcher lists again by itself.
fn until_watch_fails<T>(events: impl Stream<Item = watcher::Result<T>>) -> impl Stream<Item = watcher::Result<T>> {
    stream::unfold(Some(Box::pin(events)), |events| async {
        let mut events = events?;
        let event = events.next().await?;
        let goes_on = matches!(event, Ok(_) | Err(watcher::Error::InitialListFailed(_)));
        Some((event, goes_on.then_some(events)))
    })
}
