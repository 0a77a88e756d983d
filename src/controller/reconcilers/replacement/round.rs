//! One look at the groups that are due, and the replacements and Events that follow from it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::change::change;
use super::decision::{Change, ChangeKind, Verdict, batch_size, decide};
use super::groups::{Group, WaitingPod};
use super::writes::{self, Outcome};
use super::{Replacer, uid};
use crate::cluster::no_such_gpu::NoSuchGpuCheck;
use crate::cluster::planner_input::rank;
use crate::cluster::pods;
use crate::cluster::turns::in_turns;
use crate::controller::events::{Event, with_owner};
use crate::controller::reconcile::ReconcileContext;
use crate::controller::webhook::check::webhook_answers;

pub struct Round<'a> {
    state: &'a mut Replacer,
    context: &'a ReconcileContext,
    check: NoSuchGpuCheck<'a>,
    /// By namespace.
    webhook_answers: HashMap<String, bool>,
    /// By Job UID.
    replaced: HashMap<String, (Arc<Job>, u32)>,
}

/// A pod that is not as it should be, as the API server has it.
struct Finding {
    pod: Pod,
    change: Change,
    tries: usize,
    verdict: Verdict,
}

impl<'a> Round<'a> {
    pub fn new(
        state: &'a mut Replacer,
        context: &'a ReconcileContext,
        check: NoSuchGpuCheck<'a>,
    ) -> Self {
        Self {
            state,
            context,
            check,
            webhook_answers: HashMap::new(),
            replaced: HashMap::new(),
        }
    }

    pub async fn run(mut self, due: Vec<Group>) -> Vec<anyhow::Error> {
        let mut errors = Vec::new();
        let mut changed = Vec::new();
        for group in due {
            if !self.state.looks.take() {
                break;
            }
            let now = Instant::now();
            self.state.looked_at.insert(group.key, now);
            match self.look(&group.pods[0]).await {
                Ok(Some(finding)) => changed.push((group, finding)),
                Ok(None) => {
                    for pod in &group.pods {
                        self.state.tries.note_right(uid(&pod.summary), now);
                    }
                }
                Err(error) => errors.push(error),
            }
        }
        // If the rate limit cuts the round short, free devices have been filled.
        let urgency = |(group, first): &(Group, Finding)| {
            let only_tells = first.verdict != Verdict::Replace;
            let priority = group.pods[0].summary.priority;
            (only_tells, first.change.room == 0, Reverse(priority))
        };
        changed.sort_by_key(|(group, _)| rank(&group.pods[0].summary));
        let mut changed = in_turns(changed, |(group, _)| group.namespace());
        changed.sort_by_key(urgency);
        for (group, first) in changed {
            errors.extend(self.work_through(&group, &first).await.err());
        }
        for (job, count) in self.replaced.values() {
            let counted = writes::count_on_job(&self.context.caches.client, job, *count).await;
            errors.extend(counted.err());
        }
        errors
    }

    /// Absent if the pod is to stay as it is.
    async fn look(&mut self, waiting: &WaitingPod) -> Result<Option<Finding>> {
        let caches = &self.context.caches;
        let Some((pod, _, decision)) = caches.decide_again(&waiting.summary).await? else {
            return Ok(None);
        };
        if !pods::is_waiting(&pod) || pods::is_nominated(&pod) {
            return Ok(None);
        }
        let Some(change) = change(&pod, &decision, &caches.inventory(), &mut self.check) else {
            return Ok(None);
        };
        let past = self
            .state
            .tries
            .past(uid(&waiting.summary), &change, Instant::now());
        let obstacle = caches.obstacle(&pod, waiting.job.as_deref());
        let verdict = decide(&change, obstacle, past);
        Ok((verdict != Verdict::Keep).then_some(Finding {
            pod,
            change,
            tries: past.tries,
            verdict,
        }))
    }

    /// Each pod is decided anew, since the pods before it have changed the load.
    async fn work_through(&mut self, group: &Group, first: &Finding) -> Result<()> {
        let mut count = group.pods.len();
        if first.verdict == Verdict::Replace {
            let on_their_way = self.state.tries.on_their_way(Instant::now());
            count = batch_size(&first.change, count, first.tries, on_their_way);
            if count == 0 || !self.will_come_about(first).await? {
                return Ok(());
            }
        }
        for waiting in &group.pods[..count] {
            if !self.state.replacements.take() {
                break;
            }
            let finding = self.look(waiting).await?;
            let is_alike = |finding: &Finding| {
                finding.change.key == first.change.key
                    && (finding.verdict != Verdict::Replace || first.verdict == Verdict::Replace)
            };
            let Some(finding) = finding.filter(is_alike) else {
                break;
            };
            match &finding.verdict {
                Verdict::Replace => self.replace(waiting, finding).await?,
                Verdict::Cannot(obstacle) => {
                    self.tell(waiting, &finding.change, &obstacle.to_string())
                        .await;
                    self.state.dealt_with.insert(uid(&waiting.summary).into());
                }
                Verdict::GiveUp | Verdict::Keep => {
                    let why = "two tries have not brought that about";
                    self.tell(waiting, &finding.change, why).await;
                    return Ok(());
                }
            }
            // The rest are due in the next pass.
            self.state.looked_at.remove(&group.key);
        }
        Ok(())
    }

    /// Without the webhook, a new pod asks for what its author wrote.
    async fn will_come_about(&mut self, finding: &Finding) -> Result<bool> {
        if finding.change.kind != ChangeKind::Chosen {
            return Ok(true);
        }
        let namespace = finding.pod.namespace().unwrap_or_default();
        if let Some(answers) = self.webhook_answers.get(&namespace) {
            return Ok(*answers);
        }
        let answers = webhook_answers(&self.context.caches.client, &namespace).await?;
        if !answers {
            tracing::warn!(
                namespace,
                "replacing no pod, since the API server does not reach the webhook"
            );
        }
        self.webhook_answers.insert(namespace, answers);
        Ok(answers)
    }

    async fn replace(&mut self, waiting: &WaitingPod, finding: Finding) -> Result<()> {
        let Finding { pod, change, .. } = finding;
        let summary = &waiting.summary;
        let outcome = writes::replace(&self.context.caches.client, pod).await?;
        let now = Instant::now();
        match outcome {
            Outcome::NotDeleted => {}
            Outcome::Refused(message) => {
                self.state.tries.note_try(uid(summary), &change, now);
                anyhow::bail!("may not replace {}: {message}", summary.name_any());
            }
            Outcome::Deleted => {
                let had = summary.requests.gpus.clone();
                self.state
                    .tries
                    .note_replaced(uid(summary), had, &change, now);
                self.state.dealt_with.insert(uid(summary).into());
                self.report(waiting, &change).await;
            }
        }
        Ok(())
    }

    async fn report(&mut self, waiting: &WaitingPod, change: &Change) {
        let name = waiting.summary.name_any();
        tracing::debug!(
            namespace = waiting.summary.namespace(),
            pod = name,
            next = change.sentence,
            "replaced a waiting pod"
        );
        self.context.metrics.replacements.inc();
        // A Job that Kueue queues is left as it was applied.
        if let (Some(job), None) = (&waiting.job, &waiting.summary.pod_set) {
            let entry = self.replaced.entry(job.uid().unwrap_or_default());
            entry.or_insert_with(|| (job.clone(), 0)).1 += 1;
        }
        let message = format!("Replaced the waiting pod {name}. {}", change.sentence);
        let event = Event::normal("Resizing", message).with_key(uid(&waiting.summary));
        let owner = with_owner(&*waiting.summary).into_iter().skip(1);
        self.context.events.publish(owner, &event).await;
    }

    async fn tell(&self, waiting: &WaitingPod, change: &Change, why: &str) {
        let outlook = if change.is_stranded {
            "No node can supply what it asks for."
        } else {
            "It can also go on waiting."
        };
        let message = format!(
            "A new pod should ask for {}, but migfit does not replace this one, since {why}. \
             Delete it, or what owns it, and create that again. {outlook}",
            change.request
        );
        let event = Event::warning("NotReplaced", message);
        let subjects = with_owner(&*waiting.summary);
        self.context.events.publish(subjects, &event).await;
    }
}
