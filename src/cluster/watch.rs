//! Caches that follow the API server.

use std::fmt::Debug;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use kube::runtime::reflector::{self, Store};
use kube::runtime::utils::Backoff;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

/// Wakes every loop that waits for something to change. Signals that come in a burst count as one.
#[derive(Clone, Default)]
pub struct Bell(watch::Sender<()>);

pub struct Listener(watch::Receiver<()>);

impl Bell {
    pub fn ring(&self) {
        self.0.send_replace(());
    }

    pub fn listen(&self) -> Listener {
        Listener(self.0.subscribe())
    }
}

impl Listener {
    /// Returns when the bell has rung since the last call, or after `at_most`.
    pub async fn wait(&mut self, at_most: Duration) {
        if let Ok(Err(_closed)) = tokio::time::timeout(at_most, self.0.changed()).await {
            tokio::time::sleep(at_most).await;
        }
    }
}

/// Doubles to a few seconds. The library's own goes to a minute, and all that time decisions would rest on stale data.
struct ShortBackoff(u32);

impl Iterator for ShortBackoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        self.0 = (self.0 + 1).min(5);
        Some(Duration::from_millis(125 << self.0))
    }
}

impl Backoff for ShortBackoff {
    fn reset(&mut self) {
        self.0 = 0;
    }
}

/// Keeps a store current for the life of the process. `on_event` runs after the store has taken each event.
pub fn follow<K>(
    api: Api<K>,
    config: watcher::Config,
    trim: fn(&mut K),
    mut on_event: impl FnMut(&watcher::Event<K>, &Store<K>) + Send + 'static,
) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(api, config)
        .backoff(ShortBackoff(0))
        .modify(move |object| {
            object.meta_mut().managed_fields = None;
            trim(object);
            // The parser's lists and strings have room to spare, and a copy's have none.
            *object = object.clone();
        });
    let reader = store.clone();
    tokio::spawn(events.reflect(writer).for_each(move |event| {
        match event {
            Ok(event) => on_event(&event, &reader),
            Err(error) => {
                let cause = anyhow::Error::from(error).root_cause().to_string();
                tracing::warn!(kind = %K::kind(&()), cause, "cannot watch; trying again");
            }
        }
        std::future::ready(())
    }));
    store
}

pub fn is_warm<K>(store: &Store<K>) -> bool
where
    K: Resource<DynamicType = ()> + Clone + 'static,
{
    matches!(store.wait_until_ready().now_or_never(), Some(Ok(())))
}

/// Watches one object, which RBAC can then grant by name.
pub fn named(name: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("metadata.name={name}"))
}
