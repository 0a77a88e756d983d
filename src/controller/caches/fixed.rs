//! Caches with fixed contents, for tests and benchmarks.

use kube::Resource;
use kube::runtime::reflector;
use kube::runtime::watcher::Event;

use super::*;
use crate::fuzz::objects::Objects;

pub fn store<K: Resource<DynamicType = ()> + Clone>(
    objects: impl IntoIterator<Item = K>,
) -> Store<K> {
    let (store, mut writer) = reflector::store();
    for object in objects {
        writer.apply_watcher_event(&Event::InitApply(object));
    }
    writer.apply_watcher_event(&Event::InitDone);
    store
}

impl Caches {
    pub fn empty(client: Client) -> Self {
        let caches = Self {
            client,
            own_namespace: "migfit-system".into(),
            trigger: Trigger::default(),
            pods: store([]),
            failure_index: NamespaceIndex::of(has_failures),
            nodes: store([]),
            gpu_nodes: store([]),
            workloads: store([]),
            workload_index: NamespaceIndex::of_all(),
            namespaces: store([]),
            quotas: store([]),
            quota_index: NamespaceIndex::of_all(),
            limit_ranges: store([]),
            limit_range_index: NamespaceIndex::of_all(),
            jobs: store([]),
            disruption_budgets: store([]),
            volumes: store([]),
            kueue: None,
            inventory: Arc::default(),
            successors: Arc::default(),
            relists: Arc::default(),
            unreadable: UnreadableObjects::default(),
            default_policy: Policy::default(),
            preemption: true,
        };
        caches.index_afresh();
        caches
    }

    /// As the watches would fill them.
    pub fn holding(client: Client, objects: &Objects) -> Self {
        fn trimmed<K: Kind>(objects: &Objects, trim: fn(&mut K)) -> Store<K> {
            let mut all = objects.readable();
            all.iter_mut().for_each(trim);
            store(all)
        }
        let caches = Self {
            pods: trimmed(objects, trim::summary),
            nodes: trimmed(objects, trim::node),
            gpu_nodes: store(objects.readable()),
            workloads: trimmed(objects, trim::workload),
            jobs: trimmed(objects, trim::job),
            namespaces: store(objects.readable()),
            quotas: store(objects.readable()),
            limit_ranges: store(objects.readable()),
            disruption_budgets: trimmed(objects, trim::disruption_budget),
            ..Self::empty(client)
        };
        caches.index_afresh();
        caches
    }

    pub fn enforcing(mut self, name: &str) -> Self {
        let mut namespace = Namespace::default();
        namespace.metadata.name = Some(name.into());
        let labels = namespace.labels_mut();
        labels.insert(MODE_LABEL.into(), Mode::Enforce.to_string());
        self.namespaces = store([namespace]);
        self
    }

    /// After stores have been replaced.
    pub fn index_afresh(&self) {
        self.failure_index.update(&Event::InitDone, &self.pods);
        self.workload_index
            .update(&Event::InitDone, &self.workloads);
        self.quota_index.update(&Event::InitDone, &self.quotas);
        self.limit_range_index
            .update(&Event::InitDone, &self.limit_ranges);
        self.update_inventory();
    }
}
