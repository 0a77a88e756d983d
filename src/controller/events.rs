//! Kubernetes Events, each written once.
//!
//! An Event's name is a hash of what it is about, so a second leader that tells the same news is refused.
//! The library's recorder would instead fold Events with one reason into a series, and lose their messages.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, Resource, ResourceExt};

use crate::api::gpu_node::GpuNode;
use crate::api::names::short_hash;
use crate::text::one_line;

/// The API server's default. What is still true after that is told again.
const EVENT_LIFETIME: Duration = Duration::from_secs(3600);

pub struct Events {
    client: Client,
    /// By a hash of the name. A large cluster has tens of thousands an hour.
    told: Mutex<HashMap<u64, Instant>>,
}

pub struct News {
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
    /// Tells this news from an earlier one in the same words.
    pub occasion: String,
}

impl News {
    pub fn normal(reason: &'static str, message: String) -> Self {
        Self {
            is_warning: false,
            reason,
            message,
            occasion: String::new(),
        }
    }

    pub fn warning(reason: &'static str, message: String) -> Self {
        Self {
            is_warning: true,
            ..Self::normal(reason, message)
        }
    }

    pub fn on(self, occasion: &str) -> Self {
        Self {
            occasion: occasion.to_owned(),
            ..self
        }
    }
}

pub fn node_and_gpu_node(gpu_node: &GpuNode) -> [ObjectReference; 2] {
    // `kubectl describe node` finds Events by the name in place of the UID, as the kubelet writes them.
    let name = gpu_node.metadata.name.clone();
    [
        ObjectReference {
            kind: Some("Node".into()),
            api_version: Some("v1".into()),
            uid: name.clone(),
            name,
            ..ObjectReference::default()
        },
        gpu_node.object_ref(&()),
    ]
}

/// A warning reaches only a pod's creator, which is often a controller, so its owner is told too.
pub fn pod_and_owner(pod: &Pod) -> Vec<ObjectReference> {
    let owners = pod
        .owner_references()
        .iter()
        .filter(|owner| owner.controller == Some(true))
        .map(|owner| ObjectReference {
            api_version: Some(owner.api_version.clone()),
            kind: Some(owner.kind.clone()),
            name: Some(owner.name.clone()),
            namespace: pod.namespace(),
            uid: Some(owner.uid.clone()),
            ..ObjectReference::default()
        });
    [pod.object_ref(&())].into_iter().chain(owners).collect()
}

impl Events {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            told: Mutex::default(),
        }
    }

    /// An Event is never worth holding up other work, so a failure is only logged.
    pub async fn tell(&self, subjects: impl IntoIterator<Item = ObjectReference>, news: &News) {
        for subject in subjects {
            let name = format!(
                "migfit.{}",
                short_hash(&format!(
                    "{:?}",
                    (&subject.uid, news.reason, &news.message, &news.occasion)
                ))
            );
            if !self.is_new(&name) {
                continue;
            }
            let api = Api::<Event>::namespaced(
                self.client.clone(),
                subject.namespace.as_deref().unwrap_or("default"),
            );
            let now = Some(Time(jiff::Timestamp::now()));
            let event = Event {
                metadata: ObjectMeta {
                    name: Some(name),
                    ..ObjectMeta::default()
                },
                involved_object: subject,
                type_: Some(if news.is_warning { "Warning" } else { "Normal" }.into()),
                reason: Some(news.reason.into()),
                message: Some(one_line(&news.message, 900)),
                source: Some(EventSource {
                    component: Some("migfit".into()),
                    host: None,
                }),
                count: Some(1),
                first_timestamp: now.clone(),
                last_timestamp: now,
                ..Event::default()
            };
            match api.create(&PostParams::default(), &event).await {
                Ok(_) => {}
                Err(kube::Error::Api(status)) if status.is_already_exists() => {}
                Err(error) => {
                    tracing::warn!(%error, reason = news.reason, "cannot write an Event")
                }
            }
        }
    }

    fn is_new(&self, name: &str) -> bool {
        let mut told = self.told.lock().unwrap_or_else(PoisonError::into_inner);
        let key = told.hasher().hash_one(name);
        if told
            .get(&key)
            .is_some_and(|at| at.elapsed() < EVENT_LIFETIME)
        {
            return false;
        }
        if told.len() == told.capacity() {
            told.retain(|_, at| at.elapsed() < EVENT_LIFETIME);
        }
        told.insert(key, Instant::now());
        true
    }
}
