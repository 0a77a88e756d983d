//! Finds a namespace's objects without a look at every other.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};

type NamesByNamespace = HashMap<String, BTreeSet<String>>;

#[derive(Clone)]
pub struct NamespaceIndex<K> {
    names: Arc<Mutex<NamesByNamespace>>,
    includes: fn(&K) -> bool,
}

impl<K: Resource<DynamicType = ()> + Clone> NamespaceIndex<K> {
    pub fn of(includes: fn(&K) -> bool) -> Self {
        Self {
            names: Arc::default(),
            includes,
        }
    }

    pub fn of_all() -> Self {
        Self::of(|_| true)
    }

    fn names(&self) -> MutexGuard<'_, NamesByNamespace> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After the store has taken the event.
    pub fn update(&self, event: &Event<K>, store: &Store<K>) {
        let names = &mut *self.names();
        match event {
            Event::Apply(object) if (self.includes)(object) => insert(names, object),
            Event::Apply(object) | Event::Delete(object) => remove(names, object),
            // The store shows a new listing only once that is complete.
            Event::Init | Event::InitApply(_) => {}
            Event::InitDone => {
                names.clear();
                for object in store.state_filter(self.includes) {
                    insert(names, &*object);
                }
            }
        }
    }

    pub fn within(&self, namespace: &str, store: &Store<K>) -> Vec<Arc<K>> {
        let names = self.names();
        let own = names.get(namespace).into_iter().flatten();
        own.filter_map(|name| store.get(&ObjectRef::new(name).within(namespace)))
            .collect()
    }
}

fn insert(names: &mut NamesByNamespace, object: &impl Resource) {
    let namespace = object.namespace().unwrap_or_default();
    names
        .entry(namespace)
        .or_default()
        .insert(object.name_any());
}

fn remove(names: &mut NamesByNamespace, object: &impl Resource) {
    let namespace = object.namespace().unwrap_or_default();
    if let Some(own) = names.get_mut(&namespace) {
        own.remove(&object.name_any());
        if own.is_empty() {
            names.remove(&namespace);
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    #[test]
    fn it_follows_the_store_through_changes_and_a_new_listing() {
        let object = |namespace, name| -> ConfigMap {
            serde_json::from_value(json!({"metadata": {"namespace": namespace, "name": name}}))
                .unwrap()
        };
        let excluded = |name| ConfigMap {
            immutable: Some(true),
            ..object("lab", name)
        };
        let (store, mut writer) = kube::runtime::reflector::store();
        let index = NamespaceIndex::<ConfigMap>::of(|object| object.immutable.is_none());
        for (event, expected) in [
            (Event::Apply(object("lab", "a")), "a"),
            (Event::Apply(object("other", "b")), "a"),
            (Event::Apply(object("lab", "d")), "ad"),
            (Event::Apply(excluded("d")), "a"),
            (Event::Init, "a"),
            (Event::InitApply(object("lab", "c")), "a"),
            (Event::InitApply(excluded("d")), "a"),
            (Event::InitDone, "c"),
            (Event::Delete(object("lab", "c")), ""),
        ] {
            writer.apply_watcher_event(&event);
            index.update(&event, &store);
            let found = index.within("lab", &store);
            let names: String = found.iter().map(|found| found.name_any()).collect();
            assert_eq!(names, expected);
        }
        assert!(index.names().is_empty());
    }
}
