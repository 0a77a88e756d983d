//! Kubernetes Events, each written once, from a queue.
//!
//! An Event's name is a hash of what it is about, so a second leader's copy is refused. The
//! library's recorder would instead fold Events with one reason into a series, and lose their
//! messages.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{self as core, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::{mpsc, oneshot};

use crate::api::gpu_node::GpuNode;
use crate::api::names::short_hash;
use crate::cluster::pod_summary::PodSummary;
use crate::text::one_line;

/// The API server's default. What is still true after that is published again.
const EVENT_LIFETIME: Duration = Duration::from_secs(3600);
const QUEUE_CAPACITY: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
enum EventType {
    Normal,
    Warning,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    event_type: EventType,
    pub reason: &'static str,
    pub message: String,
    key: String,
}

impl Event {
    pub fn normal(reason: &'static str, message: String) -> Self {
        Self {
            event_type: EventType::Normal,
            reason,
            message,
            key: String::new(),
        }
    }

    pub fn warning(reason: &'static str, message: String) -> Self {
        Self {
            event_type: EventType::Warning,
            ..Self::normal(reason, message)
        }
    }

    /// The key tells this Event from an earlier one in the same words.
    pub fn with_key(self, key: &str) -> Self {
        Self {
            key: key.to_owned(),
            ..self
        }
    }

    fn name(&self, subject: &ObjectReference) -> String {
        let identity = (&subject.uid, self.reason, &self.message, &self.key);
        format!("migfit.{}", short_hash(&format!("{identity:?}")))
    }

    fn to_object(&self, name: String, subject: ObjectReference) -> Box<core::Event> {
        let now = Some(Time(jiff::Timestamp::now()));
        Box::new(core::Event {
            metadata: ObjectMeta {
                name: Some(name),
                ..ObjectMeta::default()
            },
            involved_object: subject,
            type_: Some(self.event_type.to_string()),
            reason: Some(self.reason.into()),
            message: Some(one_line(&self.message, 900)),
            source: Some(EventSource {
                component: Some("migfit".into()),
                host: None,
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..core::Event::default()
        })
    }
}

pub fn node_and_gpu_node(gpu_node: &GpuNode) -> [ObjectReference; 2] {
    // `kubectl describe node` finds Events by the name in place of the UID, as the kubelet writes them.
    let name = gpu_node.metadata.name.clone();
    let node = ObjectReference {
        kind: Some("Node".into()),
        api_version: Some("v1".into()),
        uid: name.clone(),
        name,
        ..ObjectReference::default()
    };
    [node, gpu_node.object_ref(&())]
}

/// A warning reaches only a pod's creator, which is often a controller, so its owner gets it too.
pub fn pod_and_owner(pod: &PodSummary) -> Vec<ObjectReference> {
    let mut subjects = vec![pod.object_ref(&())];
    for owner in pod.owner_references() {
        subjects.push(ObjectReference {
            api_version: Some(owner.api_version.clone()),
            kind: Some(owner.kind.clone()),
            name: Some(owner.name.clone()),
            namespace: pod.namespace(),
            uid: Some(owner.uid.clone()),
            ..ObjectReference::default()
        });
    }
    subjects
}

enum Queued {
    Event(Box<core::Event>),
    /// Answered once all that came before it has been written.
    Flush(oneshot::Sender<()>),
}

pub struct EventQueue {
    sender: mpsc::Sender<Queued>,
    /// By a hash of the name. A large cluster has tens of thousands an hour.
    published: Mutex<HashMap<u64, Instant>>,
}

pub struct EventWriter {
    client: Client,
    receiver: mpsc::Receiver<Queued>,
}

impl EventQueue {
    pub fn new(client: Client) -> (Self, EventWriter) {
        let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
        let queue = Self {
            sender,
            published: Mutex::default(),
        };
        (queue, EventWriter { client, receiver })
    }

    /// Waits only while the queue is full.
    pub async fn publish(
        &self,
        subjects: impl IntoIterator<Item = ObjectReference>,
        event: &Event,
    ) {
        for subject in subjects {
            // The writer is supervised, so without it the process is stopping.
            let Ok(place) = self.sender.reserve().await else {
                return;
            };
            self.send_if_new(place, subject, event);
        }
    }

    /// Never waits. For an Event that every pass offers, so that a later one finds room for it.
    pub fn try_publish(&self, subjects: impl IntoIterator<Item = ObjectReference>, event: &Event) {
        for subject in subjects {
            let Ok(place) = self.sender.try_reserve() else {
                return;
            };
            self.send_if_new(place, subject, event);
        }
    }

    /// Returns when every Event that was published has been written, or has failed.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        // Both fail only without the writer, and then the process is stopping.
        if self.sender.send(Queued::Flush(done)).await.is_ok() {
            _ = flushed.await;
        }
    }

    fn send_if_new(&self, place: mpsc::Permit<Queued>, subject: ObjectReference, event: &Event) {
        let name = event.name(&subject);
        let mut published = self
            .published
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let key = published.hasher().hash_one(&name);
        if published
            .get(&key)
            .is_some_and(|at| at.elapsed() < EVENT_LIFETIME)
        {
            return;
        }
        if published.len() == published.capacity() {
            published.retain(|_, at| at.elapsed() < EVENT_LIFETIME);
        }
        published.insert(key, Instant::now());
        place.send(Queued::Event(event.to_object(name, subject)));
    }
}

impl EventWriter {
    /// Until the queue is dropped and empty. A failure is only logged.
    pub async fn run(mut self) {
        while let Some(queued) = self.receiver.recv().await {
            let event = match queued {
                Queued::Event(event) => event,
                Queued::Flush(done) => {
                    _ = done.send(());
                    continue;
                }
            };
            let namespace = event
                .involved_object
                .namespace
                .as_deref()
                .unwrap_or("default");
            let api = Api::<core::Event>::namespaced(self.client.clone(), namespace);
            match api.create(&PostParams::default(), &event).await {
                Ok(_) => {}
                Err(kube::Error::Api(status)) if status.is_already_exists() => {}
                Err(error) => {
                    let error = format!("{:#}", anyhow::Error::from(error));
                    tracing::warn!(error, reason = event.reason, "cannot write an Event");
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::controller::testing::{client_answering, eventually};

    fn subjects(count: usize) -> impl Iterator<Item = ObjectReference> {
        (0..count).map(|number| ObjectReference {
            uid: Some(number.to_string()),
            ..ObjectReference::default()
        })
    }

    #[tokio::test]
    async fn publishing_does_not_wait_for_the_api_server_and_writes_each_event_once() {
        let (client, calls) = client_answering(409, "AlreadyExists");
        let (queue, writer) = EventQueue::new(client);
        let event = Event::warning("NoSuchGpu", "text".into());
        for event in [&event, &event, &event.clone().with_key("again")] {
            queue
                .publish(subjects(1), event)
                .now_or_never()
                .expect("the queue has room");
        }
        drop(queue);
        writer.run().await;
        let calls = calls.lock().unwrap();
        assert_eq!(calls.len(), 2);
        let (path, body) = &calls[0];
        assert_eq!(path, "/api/v1/namespaces/default/events");
        assert_eq!(
            [&body["type"], &body["reason"], &body["message"]],
            ["Warning", "NoSuchGpu", "text"]
        );
    }

    #[tokio::test]
    async fn a_flush_waits_for_the_writes() {
        let (client, calls) = client_answering(409, "AlreadyExists");
        let (queue, writer) = EventQueue::new(client);
        tokio::spawn(writer.run());
        queue
            .publish(subjects(3), &Event::normal("Measured", String::new()))
            .await;
        queue.flush().await;
        assert_eq!(calls.lock().unwrap().len(), 3);
    }

    #[tokio::test]
    async fn an_event_that_found_the_queue_full_is_taken_later() {
        let (client, calls) = client_answering(409, "AlreadyExists");
        let (queue, writer) = EventQueue::new(client);
        let event = Event::normal("Sized", String::new());
        queue.try_publish(subjects(QUEUE_CAPACITY + 1), &event);
        assert_eq!(writer.receiver.len(), QUEUE_CAPACITY);
        tokio::spawn(writer.run());
        queue.publish(subjects(QUEUE_CAPACITY + 1), &event).await;
        assert!(eventually(|| calls.lock().unwrap().len() == QUEUE_CAPACITY + 1).await);
    }
}
