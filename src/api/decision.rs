//! Reads the webhook's sentence back. It is all that a run's record keeps of why it had its device.

use std::fmt::Display;

use super::gpu_workload::RunRecord;
use super::names::Mode;
use crate::policy::{Doubt, FullCardCause, KeepCause, SpeedLimit, Unpredictable};
use crate::units::Mib;

/// What sets a container's least device in `enforce` mode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SizedBy {
    History,
    /// By `migfit.io/memory`.
    Declaration(Mib),
    NamespaceDefault,
    /// The GpuWorkload's `profile` or `maxMemory`.
    WorkloadSpec,
    /// The pod names a profile.
    Request,
    /// No slice would do, as for a rank of a distributed job.
    NeedOfFullCard,
    /// A full card, until the pod has `migfit.io/memory`.
    MissingDeclaration,
    /// A full card, until the pod has `migfit.io/workload`.
    MissingWorkloadName,
}

impl RunRecord {
    /// Whether migfit chose its device.
    pub fn was_enforced(&self) -> bool {
        self.sentence().starts_with("Chose ")
    }

    /// The mode that it was admitted in. Absent if its pod was kept as it was in any mode.
    pub fn mode(&self) -> Option<Mode> {
        if self.was_enforced() {
            return Some(Mode::Enforce);
        }
        let says = |mode: &Mode| self.sentence().contains(&format!(" in {mode} mode, "));
        [Mode::Observe, Mode::Measure].into_iter().find(says)
    }

    /// Whether its pod's `migfit.io/min-compute`, video or deadline ruled out a slice that fits.
    pub fn was_held_to_speed(&self) -> bool {
        let limits = [
            SpeedLimit::MinCompute,
            SpeedLimit::VideoDecoder,
            SpeedLimit::Deadline,
        ];
        let mut phrases = limits.iter().map(ToString::to_string);
        phrases.any(|phrase| self.sentence().contains(&phrase))
    }

    pub fn sized_by(&self) -> SizedBy {
        let sentence = self.sentence();
        let says = |phrases: &[&dyn Display]| {
            let mut phrases = phrases.iter();
            phrases.any(|phrase| sentence.contains(&phrase.to_string()))
        };
        if says(&[&"pins that profile", &"GpuWorkload's maxMemory"]) {
            SizedBy::WorkloadSpec
        } else if let Some(memory) = declared(sentence) {
            SizedBy::Declaration(memory)
        } else if says(&[&"the namespace's default"]) {
            SizedBy::NamespaceDefault
        } else if says(&[&"it names that profile"]) {
            SizedBy::Request
        } else if says(&[
            &KeepCause::SeveralGpus,
            &KeepCause::Sharded,
            &KeepCause::Rank,
            &KeepCause::Graphics,
            &KeepCause::VideoEncoder,
            &KeepCause::OtherPlugin,
            &KeepCause::InheritsVisibleDevices,
            &KeepCause::Privileged,
            &KeepCause::NamesNode,
            &FullCardCause::UnifiedMemory,
            &FullCardCause::NoRoomForEachContainer,
        ]) {
            SizedBy::NeedOfFullCard
        } else if says(&[
            &Doubt::Server,
            &KeepCause::EveryCapability,
            &Unpredictable::Notebook,
            &Unpredictable::Shell,
            &Unpredictable::Worker,
            &Unpredictable::FillsDevice,
            &Unpredictable::ScalesBatch,
        ]) {
            SizedBy::MissingDeclaration
        } else if says(&[
            &Doubt::HiddenInput,
            &Doubt::UnreadConfigMap,
            &Doubt::FetchedCode,
            &Doubt::MovingTag,
        ]) {
            SizedBy::MissingWorkloadName
        } else {
            SizedBy::History
        }
    }

    /// With several GPU containers, each has a sentence after its name.
    fn sentence(&self) -> &str {
        let decision = self.decision.as_deref().unwrap_or_default();
        let name = format!("{}: ", self.container);
        let mut sentences = decision.split(". ");
        let own = sentences.find_map(|sentence| sentence.strip_prefix(&name));
        own.unwrap_or(decision)
    }
}

fn declared(sentence: &str) -> Option<Mib> {
    let (_, rest) = sentence.split_once("it declares ")?;
    let (amount, _) = rest.split_once('B')?;
    amount.replace(' ', "").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Reason;
    use crate::sizing::Evidence;

    fn record(decision: String) -> RunRecord {
        RunRecord {
            container: "main".into(),
            decision: Some(decision),
            ..RunRecord::default()
        }
    }

    #[test]
    fn the_policys_reasons_are_read_back() {
        let measured = || Reason::Measured(Evidence::NoRuns);
        let doubt = |doubt| Reason::NoAdviceYet {
            doubt,
            published: None,
        };
        let notebook = Unpredictable::Notebook;
        for (reason, expected) in [
            (measured(), SizedBy::History),
            (Reason::Declared(Mib(8704)), SizedBy::Declaration(Mib(8704))),
            (Reason::Declared(Mib(512)), SizedBy::Declaration(Mib(512))),
            (
                Reason::NamespaceDefault(notebook),
                SizedBy::NamespaceDefault,
            ),
            (Reason::Pinned, SizedBy::WorkloadSpec),
            (
                Reason::MaxMemory(measured().into(), Mib(1)),
                SizedBy::WorkloadSpec,
            ),
            (Reason::NamesProfile, SizedBy::Request),
            (Reason::Kept(KeepCause::Rank), SizedBy::NeedOfFullCard),
            (
                Reason::NothingDeclared(notebook),
                SizedBy::MissingDeclaration,
            ),
            (doubt(Doubt::Server), SizedBy::MissingDeclaration),
            (doubt(Doubt::FetchedCode), SizedBy::MissingWorkloadName),
            (
                Reason::Kept(KeepCause::OtherPlugin),
                SizedBy::NeedOfFullCard,
            ),
            (doubt(Doubt::MovingTag), SizedBy::MissingWorkloadName),
        ] {
            let record = record(format!("Chose a device: {reason}."));
            assert_eq!(record.sized_by(), expected, "{reason}");
        }
    }

    #[test]
    fn of_several_containers_only_its_own_sentence_counts() {
        let both = format!(
            "side: Chose a device: {}. main: Kept a device: {}.",
            Reason::Declared(Mib(8192)),
            Reason::NamesProfile
        );
        let record = record(both);
        assert_eq!(
            (record.sized_by(), record.was_enforced()),
            (SizedBy::Request, false)
        );
    }
}
