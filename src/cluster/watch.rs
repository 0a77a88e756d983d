//! Caches that follow the API server.

use std::fmt::Debug;
use std::time::Duration;

use backon::ExponentialBuilder;
use futures::{FutureExt, StreamExt};
use kube::runtime::reflector::{self, Store};
use kube::runtime::watcher::ExponentialBackoff;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::supervisor::Supervisor;

/// Wakes every loop that waits for something to change. A burst counts as one.
#[derive(Clone, Default)]
pub struct Trigger(watch::Sender<()>);

pub struct Subscription(watch::Receiver<()>);

impl Trigger {
    pub fn notify(&self) {
        self.0.send_replace(());
    }

    pub fn subscribe(&self) -> Subscription {
        Subscription(self.0.subscribe())
    }

    /// An `on_event` for [`reflect`] that only notifies.
    pub fn on_any_event<K>(&self) -> impl Fn(&watcher::Event<K>, &Store<K>) + Send + use<K>
    where
        K: Resource<DynamicType = ()> + 'static,
    {
        let trigger = self.clone();
        move |_, _| trigger.notify()
    }
}

impl Subscription {
    /// Returns when there has been a notification since the last call, or after `timeout`.
    pub async fn wait(&mut self, timeout: Duration) {
        if let Ok(Err(_closed)) = tokio::time::timeout(timeout, self.0.changed()).await {
            tokio::time::sleep(timeout).await;
        }
    }
}

/// At most 4 s, as jitter can double a delay. The library's default goes to a minute, and all that
/// time decisions would rest on stale data.
fn backoff() -> ExponentialBackoff {
    ExponentialBuilder::default()
        .with_min_delay(Duration::from_millis(250))
        .with_max_delay(Duration::from_secs(2))
        .with_jitter()
        .without_max_times()
        .into()
}

/// Keeps a store current in a supervised task. `on_event` runs after the store has taken each event.
pub fn reflect<K>(
    supervisor: &mut Supervisor,
    api: Api<K>,
    config: watcher::Config,
    trim: fn(&mut K),
    mut on_event: impl FnMut(&watcher::Event<K>, &Store<K>) + Send + 'static,
) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let mut events = watcher(api, config)
        .backoff(backoff())
        .modify(move |object| {
            object.meta_mut().managed_fields = None;
            trim(object);
        })
        .reflect(writer)
        .boxed();
    let reader = store.clone();
    supervisor.spawn(format!("watch {}", K::plural(&())), async move {
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => on_event(&event, &reader),
                Err(error) => {
                    let cause = anyhow::Error::from(error).root_cause().to_string();
                    tracing::warn!(kind = %K::kind(&()), cause, "cannot watch; trying again");
                }
            }
        }
        Ok(())
    });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_never_gives_up_and_waits_at_most_4_seconds() {
        let delays: Vec<_> = backoff().take(1000).collect();
        assert_eq!(delays.len(), 1000);
        assert!(delays.iter().all(|delay| *delay <= Duration::from_secs(4)));
    }
}
