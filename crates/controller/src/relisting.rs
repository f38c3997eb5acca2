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

use crate::retry::Backoff;

/// A watch that fails sooner than this after its list is taken to be failing for good, and is retried ever more slowly.
const STEADY: Duration = Duration::from_secs(60);

/// Like kube's watcher, but it lists again after each failure of the watch, and whenever `relist` is sent to.
pub(crate) fn relisting_watcher<K>(
    api: Api<K>,
    config: watcher::Config,
    relist: watch::Receiver<()>,
) -> impl Stream<Item = watcher::Result<watcher::Event<K>>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    stream::iter(pauses_before_lists()).then(sleep).flat_map(move |()| {
        let events = watcher(api.clone(), config.clone()).default_backoff();
        let mut relist = relist.clone();
        relist.mark_unchanged();
        until_watch_fails(events).take_until(next_request(relist))
    })
}

/// No pause before the first list, and ever longer ones while lists follow each other quickly.
fn pauses_before_lists() -> impl Iterator<Item = Duration> {
    let mut backoff = Backoff::new();
    let mut last_list: Option<Instant> = None;
    std::iter::repeat_with(move || {
        let now = Instant::now();
        let Some(previous) = last_list.replace(now) else { return Duration::ZERO };
        if now - previous > STEADY {
            backoff.reset();
        }
        backoff.next_delay()
    })
}

async fn next_request(mut relist: watch::Receiver<()>) {
    if relist.changed().await.is_err() {
        // The sender is gone, so no request will come.
        std::future::pending().await
    }
}

/// Ends after passing on the failure. A list that fails does not end it, because the watcher lists again by itself.
fn until_watch_fails<T>(events: impl Stream<Item = watcher::Result<T>>) -> impl Stream<Item = watcher::Result<T>> {
    stream::unfold(Some(Box::pin(events)), |events| async {
        let mut events = events?;
        let event = events.next().await?;
        let goes_on = matches!(event, Ok(_) | Err(watcher::Error::InitialListFailed(_)));
        Some((event, goes_on.then_some(events)))
    })
}
