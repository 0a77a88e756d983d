//! The status as text, 80 columns wide but for long names. It has no colours, so it reads the same in a pipe.

use itertools::Itertools;

use super::StatusView;
use super::cards::{CardView, DeviceView, NodeView};
use super::waiting::{WaitCategory, WaitingPodView};
use super::workloads::WorkloadView;
use crate::cli::table::{count, paragraph};
use crate::text::{one_line, without_digits};
use crate::units::Mib;

const BAR_COLUMNS: usize = 72;
/// Of a backlog of like pods, only the first are named.
const MOST_NAMES: usize = 3;

pub fn status(status: &StatusView) -> String {
    let nodes = match &status.nodes {
        None => "No cards are shown, since you may not list nodes and GpuNodes.\n\n".into(),
        Some(nodes) if nodes.is_empty() => {
            "No agent has found a GPU: see kubectl migfit doctor.\n\n".into()
        }
        Some(nodes) => nodes.iter().map(node).collect::<String>(),
    };
    nodes + &queue(&status.waiting, status.namespace.as_deref()) + &workloads(&status.workloads)
}

/// Those with one price in one queue share the first one's reason, whose figures change with each run.
fn workloads(all: &[WorkloadView]) -> String {
    if all.is_empty() {
        return String::new();
    }
    let key = |view: &&WorkloadView| {
        let words = (view.message.as_deref()).map(without_digits);
        (
            view.state,
            view.namespace.clone(),
            view.queue.clone(),
            view.shares,
            words,
        )
    };
    let groups = all.iter().into_group_map_by(key);
    let mut text = format!("\nIn Kueue: {}\n", count(all.len(), "Workload"));
    for first in all.iter().unique_by(key) {
        let alike = groups.get(&key(&first)).into_iter().flatten();
        let names = first_names(alike.map(|view| (&view.namespace, &view.workload)));
        let WorkloadView {
            state,
            queue,
            shares,
            ..
        } = first;
        text += &paragraph(
            &format!("{state} in {queue}, at {shares} each: {names}"),
            "  ",
        );
        text += &paragraph(
            first
                .message
                .as_deref()
                .unwrap_or("migfit has given it no rebate."),
            "    ",
        );
    }
    text
}

fn node(node: &NodeView) -> String {
    let role = if node.served { "serving" } else { "measuring" };
    let states = [
        Some(role),
        node.cordoned.then_some("cordoned"),
        (!node.ready).then_some("not ready"),
    ];
    let states: Vec<_> = states.into_iter().flatten().collect();
    let title = paragraph(
        &format!("{} ({}): {}", node.name, states.join(", "), node.message),
        "",
    );
    title + &node.cards.iter().map(card).collect::<String>() + "\n"
}

fn card(card: &CardView) -> String {
    let creating: Vec<_> = card.creating.iter().map(ToString::to_string).collect();
    let notes = [
        card.unhealthy
            .as_ref()
            .map(|fault| format!("unhealthy: {fault}")),
        (!creating.is_empty()).then(|| format!("carving {}", creating.join(", "))),
        card.turning_mig_off.then(|| "turning MIG off".into()),
        card.problem
            .as_ref()
            .map(|problem| format!("refused: {problem}")),
    ];
    let notes: String = notes
        .iter()
        .flatten()
        .map(|note| paragraph(note, "    "))
        .collect();
    let rows: String = card
        .devices
        .iter()
        .flat_map(|device| rows(card, device))
        .collect();
    format!(
        "  gpu{}  {}\n{}{rows}{notes}",
        card.index,
        one_line(&card.model, 70),
        bar(card)
    )
}

/// Each device is as wide as its memory slots: its name, and under that its peak against its memory.
fn bar(card: &CardView) -> String {
    let slots = card.slots.clamp(1, BAR_COLUMNS as u32 / 2);
    let width = |covered: u32| covered as usize * (BAR_COLUMNS / slots as usize) - 1;
    let empty = |covered| (" ".repeat(width(covered)), "·".repeat(width(covered)));
    let mut cells = Vec::new();
    let mut next = 0;
    for device in &card.devices {
        let (start, end) = (
            device.start.max(next),
            device.start.saturating_add(device.slots).min(slots),
        );
        if start >= end {
            continue;
        }
        cells.extend((start > next).then(|| empty(start - next)));
        let name = device.profile.as_deref().unwrap_or("whole card, MIG off");
        let width = width(end - start);
        cells.push((
            format!("{:width$.width$}", one_line(name, width)),
            gauge(device, width),
        ));
        next = end;
    }
    cells.extend((slots > next).then(|| empty(slots - next)));
    let (names, gauges): (Vec<_>, Vec<_>) = cells.into_iter().unzip();
    format!("    │{}│\n    │{}│\n", names.join("│"), gauges.join("│"))
}

fn gauge(device: &DeviceView, width: usize) -> String {
    let word = match device {
        DeviceView { busy: true, .. } => {
            let share = device.peak_mib.unwrap_or(0) as f64 / device.memory_mib.max(1) as f64;
            let filled = ((share * width as f64).ceil() as usize).min(width);
            return "█".repeat(filled) + &"░".repeat(width - filled);
        }
        DeviceView {
            unhealthy: Some(_), ..
        } => "faulty",
        DeviceView { draining: true, .. } => "draining",
        _ => "free",
    };
    format!("{word:width$.width$}")
}

/// One for each holder. A device with nothing more to say than the bar does has none.
fn rows(card: &CardView, device: &DeviceView) -> Vec<String> {
    let label = device.profile.as_ref().map_or("whole".into(), |profile| {
        format!("{profile}@{}", device.start)
    });
    let fault = device
        .unhealthy
        .as_ref()
        .filter(|_| card.unhealthy.is_none());
    let marks = [
        (device.draining && device.busy).then(|| "draining".into()),
        fault.map(|fault| format!("unhealthy: {fault}")),
    ];
    let marks: String = marks
        .iter()
        .flatten()
        .map(|mark| format!(" ({mark})"))
        .collect();
    let row = |peak: Option<u64>, who: &str| {
        let peak = peak.map_or("-".into(), |peak| Mib(peak).to_string());
        let memory = Mib(device.memory_mib).to_string();
        one_line(
            &format!("    {label:<11} {peak:>9} of {memory:<9}  {who}{marks}"),
            500,
        ) + "\n"
    };
    let holders = device.holders.iter();
    match (&device.holders[..], device.busy) {
        ([], true) => vec![row(device.peak_mib, "in use")],
        ([], false) => fault.map(|_| row(None, "idle")).into_iter().collect(),
        _ => holders
            .map(|holder| {
                row(
                    holder.peak_mib,
                    &format!("{}/{}", holder.namespace, holder.pod),
                )
            })
            .collect(),
    }
}

fn queue(waiting: &[WaitingPodView], namespace: Option<&str>) -> String {
    let place = namespace
        .map(|name| format!(" in namespace {name}"))
        .unwrap_or_default();
    if waiting.is_empty() {
        return format!("No GPU pod is waiting{place}.\n");
    }
    let mut groups: Vec<(String, Vec<&WaitingPodView>)> = Vec::new();
    for pod in waiting {
        let why = why(pod);
        match groups
            .iter_mut()
            .find(|(other, pods)| *other == why && pods[0].requests == pod.requests)
        {
            Some((_, pods)) => pods.push(pod),
            None => groups.push((why, vec![pod])),
        }
    }
    let groups: String = groups
        .iter()
        .map(|(why, pods)| paragraph(&who(pods), "  ") + &paragraph(why, "    "))
        .collect();
    format!("Waiting{place}: {}\n{groups}", count(waiting.len(), "pod"))
}

fn why(pod: &WaitingPodView) -> String {
    let scheduler = match &pod.scheduler_message {
        _ if pod.reason != WaitCategory::Scheduler => String::new(),
        Some(message) => format!("The scheduler says: {message}"),
        None => "No scheduler has looked at it yet.".into(),
    };
    format!(
        "{}: {}",
        pod.reason.name(),
        format!("{} {scheduler}", pod.message).trim()
    )
}

/// Of objects that are given by namespace and name.
fn first_names<'a>(mut all: impl Iterator<Item = (&'a String, &'a String)>) -> String {
    let first = all.by_ref().take(MOST_NAMES);
    let names = first
        .map(|(namespace, name)| format!("{namespace}/{name}"))
        .join(", ");
    match all.count() {
        0 => names,
        others => format!("{names} and {others} more"),
    }
}

fn who(pods: &[&WaitingPodView]) -> String {
    let names = first_names(pods.iter().map(|pod| (&pod.namespace, &pod.pod)));
    let requests = pods.iter().take(1).flat_map(|pod| &pod.requests);
    let requests: Vec<_> = requests
        .map(|(resource, count)| format!("{count} x {resource}"))
        .collect();
    let longest = pods.iter().map(|pod| pod.seconds).max().unwrap_or(0);
    format!("{names}: {}, for {}", requests.join(" and "), age(longest))
}

fn age(seconds: i64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
