//! Kubernetes Events, each written once, from a queue in which the namespaces take turns.
//!
//! An Event's name is a hash of what it is about, so a second leader's copy is refused. The
//! library's recorder would instead fold Events with one reason into a series, and lose their
//! messages.

use std::collections::{HashMap, VecDeque};
use std::hash::BuildHasher;
use std::time::Duration;

use k8s_openapi::api::core::v1::{self as core, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::api::gpu_node::GpuNode;
use crate::api::names::short_hash;
use crate::text::one_line;

/// The API server's default. What is still true after that is published again.
const EVENT_LIFETIME: Duration = Duration::from_secs(3600);
/// For each namespace, and for each node.
const QUEUE_CAPACITY: usize = 256;
const MOST_TRIES: u8 = 3;
/// An Event that could not be written may be published again after this.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);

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
pub fn with_owner(object: &impl Resource<DynamicType = ()>) -> Vec<ObjectReference> {
    let mut subjects = vec![object.object_ref(&())];
    // A pod's author can write any owner, and no real one has such long names.
    let is_real = |owner: &&OwnerReference| {
        let parts = [&owner.api_version, &owner.kind, &owner.name, &owner.uid];
        parts.iter().all(|part| part.len() <= 320)
    };
    for owner in object.owner_references().iter().filter(is_real) {
        subjects.push(ObjectReference {
            api_version: Some(owner.api_version.clone()),
            kind: Some(owner.kind.clone()),
            name: Some(owner.name.clone()),
            namespace: object.namespace(),
            uid: Some(owner.uid.clone()),
            ..ObjectReference::default()
        });
    }
    subjects
}

/// A new leader does not publish again for older objects, whose Events may have expired.
pub fn is_recent(object: &impl Resource) -> bool {
    let age = |created: Time| jiff::Timestamp::now().duration_since(created.0);
    let age = object.creation_timestamp().map(age);
    age.is_some_and(|age| age < jiff::SignedDuration::from_mins(10))
}

/// Whose queue an Event on it joins: its namespace's, or that of a node.
fn queue_of(subject: &ObjectReference) -> String {
    let name = subject.name.as_deref().unwrap_or_default();
    let namespace = subject.namespace.clone();
    namespace.unwrap_or_else(|| format!("/{name}"))
}

struct Queued {
    event: Box<core::Event>,
    /// A hash of its name.
    key: u64,
    tries: u8,
}

#[derive(Default)]
struct State {
    /// None is empty.
    queues: HashMap<String, VecDeque<Queued>>,
    /// The keys of the queues, the next to have its turn first.
    turns: VecDeque<String>,
    /// Those in the queues, and the one that is being written.
    unwritten: usize,
    /// Until when an Event is not taken again, by its key. A large cluster has tens of thousands an hour.
    published: HashMap<u64, Instant>,
    /// The queue or its writer is gone, so the process is stopping.
    is_closed: bool,
}

impl State {
    fn has_room(&self, queue: &str) -> bool {
        self.queues.get(queue).map_or(0, VecDeque::len) < QUEUE_CAPACITY
    }

    /// Returns whether it was new.
    fn add(&mut self, subject: ObjectReference, event: &Event) -> bool {
        let name = event.name(&subject);
        let key = self.published.hasher().hash_one(&name);
        let now = Instant::now();
        if self.published.get(&key).is_some_and(|until| now < *until) {
            return false;
        }
        if self.published.len() == self.published.capacity() {
            self.published.retain(|_, until| now < *until);
        }
        self.published.insert(key, now + EVENT_LIFETIME);
        self.unwritten += 1;
        self.push(Queued {
            event: event.to_object(name, subject),
            key,
            tries: 0,
        });
        true
    }

    fn push(&mut self, queued: Queued) {
        let name = queue_of(&queued.event.involved_object);
        let queue = self.queues.entry(name.clone()).or_default();
        if queue.is_empty() {
            self.turns.push_back(name);
        }
        queue.push_back(queued);
    }

    fn pop(&mut self) -> Option<Queued> {
        let name = self.turns.pop_front()?;
        let queue = self.queues.get_mut(&name)?;
        let next = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&name);
        } else {
            self.turns.push_back(name);
        }
        next
    }
}

/// Dropping either end closes both.
struct Shared(watch::Sender<State>);

impl Shared {
    async fn until(&self, condition: impl Fn(&State) -> bool) {
        let mut changes = self.0.subscribe();
        let is_over = |state: &State| state.is_closed || condition(state);
        // It fails only without a sender.
        _ = changes.wait_for(is_over).await;
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.0.send_modify(|state| state.is_closed = true);
    }
}

pub struct EventQueue(Shared);

pub struct EventWriter {
    client: Client,
    state: Shared,
}

impl EventQueue {
    pub fn new(client: Client) -> (Self, EventWriter) {
        let state = watch::Sender::default();
        let queue = Self(Shared(state.clone()));
        let state = Shared(state);
        (queue, EventWriter { client, state })
    }

    /// Waits only while the subject's own queue is full.
    pub async fn publish(
        &self,
        subjects: impl IntoIterator<Item = ObjectReference>,
        event: &Event,
    ) {
        for subject in subjects {
            let queue = queue_of(&subject);
            self.0.until(|state| state.has_room(&queue)).await;
            self.try_publish([subject], event);
        }
    }

    /// Never waits. For an Event that every pass offers, so that a later one finds room for it.
    pub fn try_publish(&self, subjects: impl IntoIterator<Item = ObjectReference>, event: &Event) {
        let Shared(state) = &self.0;
        for subject in subjects {
            state.send_if_modified(|state| {
                state.has_room(&queue_of(&subject)) && state.add(subject, event)
            });
        }
    }

    /// Returns when every Event that was published has been written, or has failed.
    pub async fn flush(&self) {
        self.0.until(|state| state.unwritten == 0).await;
    }
}

impl EventWriter {
    /// Until the queue is dropped and empty.
    pub async fn run(self) {
        let Shared(state) = &self.state;
        loop {
            self.state.until(|state| state.unwritten > 0).await;
            let mut next = None;
            state.send_modify(|state| next = state.pop());
            let Some(mut queued) = next else { return };
            queued.tries += 1;
            match self.write(&queued.event).await {
                Ok(()) => state.send_modify(|state| state.unwritten -= 1),
                Err(error) if may_pass(&error) && queued.tries < MOST_TRIES => {
                    state.send_modify(|state| state.push(queued));
                }
                Err(error) => {
                    let error = format!("{:#}", anyhow::Error::from(error));
                    tracing::warn!(error, reason = queued.event.reason, "cannot write an Event");
                    state.send_modify(|state| {
                        state.unwritten -= 1;
                        let until = Instant::now() + PAUSE_AFTER_FAILURE;
                        state.published.insert(queued.key, until);
                    });
                }
            }
        }
    }

    async fn write(&self, event: &core::Event) -> kube::Result<()> {
        let namespace = event.involved_object.namespace.as_deref();
        let api = Api::namespaced(self.client.clone(), namespace.unwrap_or("default"));
        match api.create(&PostParams::default(), event).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            other => other.map(drop),
        }
    }
}

/// Anything but a refusal.
fn may_pass(error: &kube::Error) -> bool {
    !matches!(error, kube::Error::Api(status) if status.code < 500 && status.code != 429)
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

    #[tokio::test(start_paused = true)]
    async fn an_event_that_could_not_be_written_does_not_count_as_told() {
        for (code, tries) in [(503, 3), (403, 1)] {
            let (client, calls) = client_answering(code, "Failure");
            let (queue, writer) = EventQueue::new(client);
            tokio::spawn(writer.run());
            let event = Event::normal("Sized", String::new());
            for (pause, rounds) in [(0, 1), (29, 1), (1, 2)] {
                tokio::time::advance(Duration::from_secs(pause)).await;
                queue.try_publish(subjects(1), &event);
                queue.flush().await;
                assert_eq!(calls.lock().unwrap().len(), rounds * tries);
            }
        }
    }

    #[tokio::test]
    async fn a_namespace_that_has_filled_its_queue_holds_up_no_other() {
        let (client, calls) = client_answering(409, "AlreadyExists");
        let (queue, writer) = EventQueue::new(client);
        let within = |namespace: &'static str, count| {
            subjects(count).map(move |subject| ObjectReference {
                namespace: Some(namespace.into()),
                ..subject
            })
        };
        let event = |text: &str| Event::normal("Sized", text.into());
        queue.try_publish(within("noisy", 5000), &event("noisy"));
        let published = queue
            .publish(within("quiet", 1), &event("quiet"))
            .now_or_never();
        assert!(published.is_some());
        drop(queue);
        writer.run().await;
        let calls = calls.lock().unwrap();
        assert_eq!(calls.len(), QUEUE_CAPACITY + 1);
        assert_eq!(calls[1].0, "/api/v1/namespaces/quiet/events");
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
        assert_eq!(writer.state.0.borrow().unwritten, QUEUE_CAPACITY);
        tokio::spawn(writer.run());
        queue.publish(subjects(QUEUE_CAPACITY + 1), &event).await;
        assert!(eventually(|| calls.lock().unwrap().len() == QUEUE_CAPACITY + 1).await);
    }
}
