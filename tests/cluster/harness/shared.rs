//! One cluster with one A100, for the tests that change nothing outside a namespace. They take turns at its card.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::{Cluster, Kind, print_time};

static IDLE: Mutex<Option<Cluster>> = Mutex::new(None);
/// The test that finds no other waiting takes the cluster down.
static WAITING: AtomicUsize = AtomicUsize::new(0);

pub struct SharedCluster {
    /// Taken when the turn ends.
    cluster: Option<Cluster>,
    idle: MutexGuard<'static, Option<Cluster>>,
    started: Instant,
}

impl SharedCluster {
    /// Waits for its turn, and works in a new namespace that is set to enforce.
    pub fn namespace(name: &str) -> Self {
        WAITING.fetch_add(1, Ordering::SeqCst);
        let mut idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner);
        WAITING.fetch_sub(1, Ordering::SeqCst);
        let mut cluster = idle
            .take()
            .unwrap_or_else(|| Cluster::with_one_a100("shared", ""));
        let started = cluster.started.take().unwrap_or_else(Instant::now);
        cluster.add_namespace(name);
        cluster.kubectl(&format!("config set-context --current --namespace={name}"));
        cluster.namespace = name.to_owned();
        Self {
            cluster: Some(cluster),
            idle,
            started,
        }
    }
}

impl Deref for SharedCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.cluster.as_ref().unwrap()
    }
}

impl Drop for SharedCluster {
    /// A test that has failed leaves no cluster to the next.
    fn drop(&mut self) {
        let cluster = self.cluster.take().unwrap();
        if !std::thread::panicking() && WAITING.load(Ordering::SeqCst) > 0 {
            cluster.assert_clean_logs();
            cluster.kubectl("delete jobs,pods --all");
            cluster.until("the pods are gone", 0, || cluster.list(Kind::Pod).len());
            *self.idle = Some(cluster);
        }
        print_time(self.started);
    }
}
