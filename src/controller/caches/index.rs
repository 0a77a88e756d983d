//! Finds a namespace's objects without a look at every other.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};

type Names = HashMap<String, BTreeSet<String>>;

#[derive(Clone, Default)]
pub struct NamespaceIndex(Arc<Mutex<Names>>);

impl NamespaceIndex {
    fn names(&self) -> MutexGuard<'_, Names> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After the store has taken the event.
    pub fn note<K: Resource<DynamicType = ()> + Clone>(&self, event: &Event<K>, store: &Store<K>) {
        let add = |names: &mut Names, object: &K| {
            names
                .entry(object.namespace().unwrap_or_default())
                .or_default()
                .insert(object.name_any());
        };
        let names = &mut *self.names();
        match event {
            Event::Apply(object) | Event::InitApply(object) => add(names, object),
            Event::Delete(object) => {
                let namespace = object.namespace().unwrap_or_default();
                if names
                    .get_mut(&namespace)
                    .is_some_and(|own| own.remove(&object.name_any()) && own.is_empty())
                {
                    names.remove(&namespace);
                }
            }
            Event::InitDone => {
                names.clear();
                store.state().iter().for_each(|object| add(names, object));
            }
            Event::Init => {}
        }
    }

    pub fn within<K: Resource<DynamicType = ()> + Clone>(
        &self,
        namespace: &str,
        store: &Store<K>,
    ) -> Vec<Arc<K>> {
        let names = self.names();
        let own = names.get(namespace).into_iter().flatten();
        own.filter_map(|name| store.get(&ObjectRef::new(name).within(namespace)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    #[test]
    fn it_follows_the_store_through_a_new_listing() {
        let object = |namespace, name| -> ConfigMap {
            serde_json::from_value(json!({"metadata": {"namespace": namespace, "name": name}}))
                .unwrap()
        };
        let ((store, mut writer), index) =
            (kube::runtime::reflector::store(), NamespaceIndex::default());
        for (event, expected) in [
            (Event::Apply(object("lab", "a")), "a"),
            (Event::Apply(object("other", "b")), "a"),
            (Event::Init, "a"),
            (Event::InitApply(object("lab", "c")), "a"),
            (Event::InitDone, "c"),
            (Event::Delete(object("lab", "c")), ""),
        ] {
            writer.apply_watcher_event(&event);
            index.note(&event, &store);
            assert_eq!(
                index
                    .within("lab", &store)
                    .iter()
                    .map(|found| found.name_any())
                    .collect::<String>(),
                expected
            );
        }
        assert!(index.names().is_empty());
    }
}
