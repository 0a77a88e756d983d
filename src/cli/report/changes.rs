//! What someone could change so that the cards do more, and how much each change gains.

use std::collections::{BTreeMap, BTreeSet};

use strum::Display;

use super::records::WorkloadRecords;
use super::savings::Entry;
use super::words::and_more;
use crate::api::decision::SizedBy;
use crate::api::names::{self, Mode};
use crate::device::Resource;
use crate::frameworks::Framework;
use crate::text::one_line;
use crate::units::Mib;

const SHOWN: usize = 3;
/// For ranking alone: about what the prior speed saves on the smallest slice.
const LIKELY_GAIN: f64 = 0.45;
/// This many workloads of one image that each ran once look like a sweep.
const LEAST_SWEEP: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    Measure,
    Enforce,
    ServeNodes,
    DeclareMemory,
    LowerMemory,
    NameWorkload,
    ShareWorkload,
    RequestAnyGpu,
}

pub struct Change {
    pub action: Action,
    /// Absent if it is made to nodes.
    pub namespace: Option<String>,
    pub workloads: BTreeSet<String>,
    /// What the runs that it bears on held.
    pub card_hours: f64,
    to_save_hours: f64,
    owners: BTreeSet<String>,
    /// Those where its runs had cards that migfit may not carve.
    fixed_nodes: BTreeSet<String>,
    need: Option<Mib>,
    peak: Option<Mib>,
    lacks_enforce: bool,
}

/// An action, its namespace, and the workload or image that it is made to.
type Key = (Action, Option<String>, String);

pub struct Changes<'a> {
    /// By namespace and image.
    one_off_workloads: BTreeMap<(&'a str, &'a str), usize>,
    found: BTreeMap<Key, Change>,
    /// What is to save by runs that get their slice as soon as pods queue.
    pub automatic_hours: f64,
}

fn image_of_one_off(workload: &WorkloadRecords) -> Option<&str> {
    match &workload.status.history[..] {
        [only] if !only.setup.image.is_empty() => Some(&only.setup.image),
        _ => None,
    }
}

/// Where nothing tells it, no change of mode is advised.
fn mode(workload: &WorkloadRecords, entries: &[Entry]) -> Mode {
    let latest = entries.last().and_then(|entry| entry.run.record.mode());
    workload.mode.or(latest).unwrap_or(Mode::Enforce)
}

impl<'a> Changes<'a> {
    pub fn new(workloads: &'a [WorkloadRecords]) -> Self {
        let mut one_off_workloads = BTreeMap::new();
        for workload in workloads {
            if let Some(image) = image_of_one_off(workload) {
                let key = (workload.namespace.as_str(), image);
                *one_off_workloads.entry(key).or_default() += 1;
            }
        }
        Self {
            one_off_workloads,
            found: BTreeMap::new(),
            automatic_hours: 0.0,
        }
    }

    /// Gives the action for the latest of these runs that calls for one.
    pub fn add(&mut self, workload: &WorkloadRecords, entries: &[Entry]) -> Option<Action> {
        let mode = mode(workload, entries);
        // The owner may have made the change already, so the latest run says how it is sized.
        let sized_by = entries.last()?.run.record.sized_by();
        let mut latest = None;
        for entry in entries {
            let action = if entry.tally.to_save.hours > 0.0 {
                self.for_a_saving(workload, entry, sized_by, mode)
            } else {
                for_an_unknown_need(entry, sized_by, mode)
            };
            if let Some(action) = action {
                self.count(action, workload, entry, mode);
                latest = Some(action);
            } else if sized_by != SizedBy::NeedOfFullCard {
                self.automatic_hours += entry.tally.to_save.hours;
            }
        }
        latest
    }

    /// Absent if the run gets its slice as soon as pods queue.
    fn for_a_saving(
        &self,
        workload: &WorkloadRecords,
        entry: &Entry,
        sized_by: SizedBy,
        mode: Mode,
    ) -> Option<Action> {
        let one_offs = image_of_one_off(workload)
            .and_then(|image| self.one_off_workloads.get(&(&workload.namespace, image)));
        Some(match sized_by {
            SizedBy::NeedOfFullCard => return None,
            SizedBy::MissingDeclaration | SizedBy::NamespaceDefault => Action::DeclareMemory,
            SizedBy::MissingWorkloadName => Action::NameWorkload,
            SizedBy::Request => Action::RequestAnyGpu,
            SizedBy::Declaration(_)
                if entry.declares_too_much && entry.run.record.sized_by() == sized_by =>
            {
                Action::LowerMemory
            }
            SizedBy::History if one_offs.is_some_and(|count| *count >= LEAST_SWEEP) => {
                Action::ShareWorkload
            }
            _ if mode != Mode::Enforce => Action::Enforce,
            _ if entry.run.device.is_on_fixed_card => Action::ServeNodes,
            _ => return None,
        })
    }

    fn count(&mut self, action: Action, workload: &WorkloadRecords, entry: &Entry, mode: Mode) {
        let namespace = (action != Action::ServeNodes).then(|| workload.namespace.clone());
        let subject = match action {
            Action::Measure | Action::Enforce | Action::ServeNodes => "",
            Action::ShareWorkload => image_of_one_off(workload).unwrap_or_default(),
            _ => &workload.name,
        };
        let key = (action, namespace.clone(), subject.to_owned());
        let change = self.found.entry(key).or_insert_with(|| Change {
            action,
            namespace,
            workloads: BTreeSet::new(),
            card_hours: 0.0,
            to_save_hours: 0.0,
            owners: BTreeSet::new(),
            fixed_nodes: BTreeSet::new(),
            need: None,
            peak: None,
            lacks_enforce: mode != Mode::Enforce,
        });
        let record = entry.run.record;
        change.workloads.insert(workload.name.clone());
        change.card_hours += entry.tally.card_hours;
        change.to_save_hours += entry.tally.to_save.hours;
        change.owners.insert(entry.run.owner());
        if entry.run.device.is_on_fixed_card {
            change.fixed_nodes.insert(record.node.clone());
        }
        change.need = change.need.max(entry.need);
        change.peak = change.peak.max(record.run.used());
    }

    pub fn that_gain_most(self) -> Vec<Change> {
        let gain = |change: &Change| change.gain().unwrap_or(change.card_hours * LIKELY_GAIN);
        let mut changes: Vec<_> = self.found.into_values().collect();
        changes.sort_by(|a, b| gain(b).total_cmp(&gain(a)));
        changes.truncate(SHOWN);
        changes
    }
}

fn for_an_unknown_need(entry: &Entry, sized_by: SizedBy, mode: Mode) -> Option<Action> {
    let record = entry.run.record;
    if entry.tally.unsized_card_hours == 0.0 || !record.run.reserved {
        return None;
    }
    let framework = record.seen.framework.or(record.setup.framework);
    if mode < Mode::Measure && !framework.is_some_and(Framework::always_reserves) {
        return Some(Action::Measure);
    }
    (sized_by == SizedBy::MissingDeclaration).then_some(Action::DeclareMemory)
}

impl Change {
    /// In card-hours. Absent while the runs' need is unknown.
    pub fn gain(&self) -> Option<f64> {
        (self.to_save_hours > 0.0).then_some(self.to_save_hours)
    }

    /// What to do, in a sentence or two.
    pub fn text(&self) -> String {
        let namespace = one_line(self.namespace.as_deref().unwrap_or_default(), 63);
        let some_of = |names: &BTreeSet<String>| {
            let first = names.first().map_or("", String::as_str);
            and_more(&one_line(first, 80), names.len())
        };
        let pods = format!("the pods of {} in {namespace}", some_of(&self.owners));
        let (memory, workload) = (names::MEMORY, names::WORKLOAD);
        // Rounded up, it could outgrow the slice.
        let amount = self.need.unwrap_or_default().quantity();
        let text = match (self.action, self.gain().and(self.peak)) {
            (Action::Measure, _) => {
                return format!(
                    "Put namespace {namespace} in measure mode. Its runs reserve memory up front, which \
                     hides their need."
                );
            }
            (Action::ServeNodes, _) => {
                return format!(
                    "Hand the cards of {} to migfit, with MIG on, so that it can carve slices. The label is \
                     {}; first see \"Free a node\" in docs/install.md.",
                    some_of(&self.fixed_nodes),
                    names::MIG_LABEL
                );
            }
            (Action::Enforce, _) => format!("Put namespace {namespace} in enforce mode."),
            (Action::DeclareMemory, Some(peak)) => format!(
                "Set {memory}: {amount} on {pods}, if {peak} is as much as they will ever use."
            ),
            (Action::DeclareMemory, None) => format!(
                "Set {memory} on {pods} to what they need. They reserve a share of any device."
            ),
            (Action::LowerMemory, _) => format!("Lower {memory} to {amount} on {pods}."),
            (Action::NameWorkload, _) => format!(
                "Set {workload} on {pods}, if each run is like the last. Until then they keep a full card."
            ),
            (Action::ShareWorkload, _) => format!(
                "Give {pods} one {workload}, if they need alike memory. Each counts as new work, and \
                 is measured on a full card."
            ),
            (Action::RequestAnyGpu, _) => format!(
                "Have {pods} ask for {} in place of a profile, so that migfit chooses the slice.",
                Resource::Card
            ),
        };
        let mut conditions = Vec::new();
        if self.lacks_enforce && self.action != Action::Enforce {
            conditions.push("enforce mode".to_owned());
        }
        if !self.fixed_nodes.is_empty() {
            let nodes = some_of(&self.fixed_nodes);
            conditions.push(format!("MIG under migfit's control on {nodes}"));
        }
        if conditions.is_empty() {
            return text;
        }
        format!("{text} It also takes {}.", conditions.join(", and "))
    }

    /// Absent where no single command makes it safely.
    pub fn command(&self) -> Option<String> {
        let mode = match self.action {
            Action::Measure => Mode::Measure,
            Action::Enforce => Mode::Enforce,
            _ => return None,
        };
        let namespace = self.namespace.as_ref();
        let namespace = namespace.filter(|name| names::is_object_name(name))?;
        Some(format!(
            "kubectl label --overwrite namespace {namespace} {}={mode}",
            names::MODE_LABEL
        ))
    }
}
