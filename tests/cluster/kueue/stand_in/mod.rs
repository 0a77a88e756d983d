//! A stand-in for Kueue, in the default namespace. `make test-kueue` runs the same tests against a real one.
//!
//! It knows one flavor for each queue, and neither cohorts nor admission checks.

mod jobs;
mod pods;
mod scheduler;
mod webhook;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Event, watcher};
use kube::{Api, Client};
use serde_json::{Value, from_value, json};
use tokio::runtime::Runtime;
use tokio::time::{Instant, timeout_at};

use super::install::{QUEUED_KINDS, VERSION};
use crate::harness::*;

const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
const TOPOLOGY_GATE: &str = "kueue.x-k8s.io/topology";

const OF_NAMESPACES: [(&str, &str); 2] = [(VERSION, "Workload"), (VERSION, "LocalQueue")];
const OF_THE_CLUSTER: [(&str, &str); 4] = [
    (VERSION, "ClusterQueue"),
    (VERSION, "ResourceFlavor"),
    ("v1", "Node"),
    ("scheduling.k8s.io/v1", "PriorityClass"),
];

struct StandIn {
    apis: BTreeMap<&'static str, Api<DynamicObject>>,
    /// By kind and name.
    objects: BTreeMap<(&'static str, String), Value>,
    transformations: Value,
}

pub fn start(state: &Path, configuration: &Value) -> Runtime {
    let runtime = runtime_in_control_network(state);
    let client = runtime.block_on(client(state));
    runtime.spawn(webhook::serve(state.to_owned()));
    let transformations = configuration["resources"]["transformations"].clone();
    runtime.spawn(StandIn::new(&client, transformations).run());
    runtime
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn has_condition(object: &Value, type_: &str) -> bool {
    let mut conditions = items(&object["status"]["conditions"]).iter();
    conditions.any(|condition| condition["type"] == type_ && condition["status"] == "True")
}

fn holds_quota(workload: &Value) -> bool {
    workload["status"]["admission"].is_object() && !has_condition(workload, "Finished")
}

/// It is to give its quota back.
fn is_evicted(workload: &Value) -> bool {
    workload["spec"]["active"] == false || has_condition(workload, "Evicted")
}

impl StandIn {
    fn new(client: &Client, transformations: Value) -> Self {
        let mut apis = BTreeMap::new();
        let kinds = QUEUED_KINDS.iter().chain(&OF_NAMESPACES);
        for known in kinds.chain(&OF_THE_CLUSTER) {
            let (api_version, kind) = *known;
            let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
            let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
            let api = match OF_THE_CLUSTER.contains(known) {
                true => Api::all_with(client.clone(), &resource),
                false => Api::namespaced_with(client.clone(), "default", &resource),
            };
            apis.insert(kind, api);
        }
        Self {
            apis,
            objects: BTreeMap::new(),
            transformations,
        }
    }

    async fn run(mut self) {
        let watches = self.apis.clone().into_iter().map(|(kind, api)| {
            let events = watcher(api, Default::default()).default_backoff();
            events.map(move |event| (kind, event)).boxed()
        });
        let mut events = stream::select_all(watches);
        loop {
            let next_round = Instant::now() + Duration::from_millis(200);
            while let Ok(Some((kind, event))) = timeout_at(next_round, events.next()).await {
                match event {
                    Ok(Event::Apply(object) | Event::InitApply(object)) => self.note(kind, object),
                    Ok(Event::Delete(object)) => {
                        self.objects.remove(&(kind, object.metadata.name.unwrap()));
                    }
                    _ => {}
                }
            }
            self.follow_jobs().await;
            self.follow_pods().await;
            self.schedule().await;
        }
    }

    /// The watch can be behind its own writes.
    fn note(&mut self, kind: &'static str, mut object: DynamicObject) {
        object.metadata.managed_fields = None;
        let object = json!(object);
        let version = |it: &Value| text(&it["metadata"]["resourceVersion"]).parse::<u64>().ok();
        let known = self
            .objects
            .entry((kind, name(&object).into()))
            .or_default();
        if version(&object) > version(known) {
            *known = object;
        }
    }

    /// Null if there is none.
    fn get(&self, kind: &'static str, name: &str) -> &Value {
        self.objects
            .get(&(kind, name.into()))
            .unwrap_or(&Value::Null)
    }

    fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        let of_kind = self.objects.iter().filter(move |(key, _)| key.0 == kind);
        of_kind.map(|(_, object)| object)
    }

    /// A write that fails is tried again in the next round.
    fn note_written(&mut self, kind: &'static str, written: kube::Result<DynamicObject>) {
        match written {
            Ok(object) => self.note(kind, object),
            Err(kube::Error::Api(status)) if status.is_not_found() => {}
            Err(error) => eprintln!("the stand-in for Kueue could not write a {kind}: {error}"),
        }
    }

    async fn patch(&mut self, kind: &'static str, name: &str, change: Value) {
        let (api, params) = (&self.apis[kind], Default::default());
        let written = match change.get("status") {
            Some(_) => api.patch_status(name, &params, &Patch::Merge(change)).await,
            None => api.patch(name, &params, &Patch::Merge(change)).await,
        };
        self.note_written(kind, written);
    }

    /// With only these conditions, all true.
    async fn set_status(&mut self, workload: &str, admission: &Value, conditions: &[&str]) {
        let conditions = conditions.iter();
        let conditions: Vec<_> = conditions
            .map(|type_| json!({"type": type_, "status": "True"}))
            .collect();
        let status = json!({"status": {"admission": admission, "conditions": conditions}});
        self.patch("Workload", workload, status).await;
    }

    async fn create_workload(&mut self, name: &str, owners: Vec<Value>, spec: Value) {
        let workload = json!({"apiVersion": VERSION, "kind": "Workload", "metadata": {"name": name, "ownerReferences": owners}, "spec": spec});
        let workload = from_value(workload).unwrap();
        let written = self.apis["Workload"]
            .create(&Default::default(), &workload)
            .await;
        self.note_written("Workload", written);
    }

    fn workload_spec(&self, owner: &Value, pod_sets: Vec<Value>) -> Value {
        let class = &pod_sets[0]["template"]["spec"]["priorityClassName"];
        let priority = self.get("PriorityClass", text(class))["value"].as_i64();
        let queue = &owner["metadata"]["labels"][QUEUE_LABEL];
        json!({"queueName": queue, "priority": priority.unwrap_or(0), "podSets": pod_sets})
    }

    /// Of the flavor that an admitted Workload has.
    fn flavor_of(&self, workload: &Value) -> &Value {
        let queue = text(&workload["status"]["admission"]["clusterQueue"]);
        let group = &self.get("ClusterQueue", queue)["spec"]["resourceGroups"][0];
        &self.get("ResourceFlavor", text(&group["flavors"][0]["name"]))["spec"]
    }
}

fn owner_reference(kind: &str, owner: &Value, is_controller: bool) -> Value {
    let (version, _) = QUEUED_KINDS.iter().find(|it| it.1 == kind).unwrap();
    json!({"apiVersion": version, "kind": kind, "name": name(owner), "uid": owner["metadata"]["uid"], "controller": is_controller})
}
