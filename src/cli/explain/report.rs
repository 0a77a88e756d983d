//! A decision, for people.

use crate::admission::{ContainerDecision, Decision};
use crate::api::names::{MODE_LABEL, Mode};
use crate::text::one_line;

pub fn describe(decision: &Decision) -> String {
    if decision.mode == Mode::Off {
        return format!(
            "  Unchanged: the namespace has no {MODE_LABEL} label, or that or the pod's is off.\n"
        );
    }
    let mut text = format!("  Mode: {}\n", decision.mode);
    text.extend(decision.containers.iter().map(container));
    if let Some(rule) = &decision.affinity.rule {
        text += &format!(
            "  Kept off nodes whose {} is {}\n",
            rule.key,
            rule.values.clone().unwrap_or_default().join(", ")
        );
    }
    text
}

fn container(decided: &ContainerDecision) -> String {
    let request = match &decided.given {
        _ if decided.all_asked.len() > 1 => {
            let counts = decided.all_asked.iter();
            let kinds: Vec<_> = counts
                .map(|(kind, count)| format!("{kind}: {count}"))
                .collect();
            format!("{} (unchanged)", kinds.join(", "))
        }
        Some(given) if *given == decided.asked => format!("{given} (unchanged)"),
        Some(given) => format!("{} -> {given}", decided.asked),
        None => format!("{} (dropped)", decided.asked),
    };
    let framework = decided
        .framework
        .map_or("not yet known".into(), |framework| framework.to_string());
    let mut rows = vec![
        ("Request", request),
        ("Decision", decided.sentence.clone()),
        ("Workload", decided.admitted.workload.clone()),
        ("Framework", framework),
    ];
    rows.extend(decided.admitted.size.map(|size| ("Size", size.to_string())));
    rows.extend(decided.cache.iter().map(|cache| {
        (
            "Mounts",
            format!("the claim {} at {}", cache.claim, cache.mount.mount_path),
        )
    }));
    rows.extend(
        decided
            .set
            .iter()
            .map(|(name, value)| ("Sets", format!("{name}={value:?}"))),
    );
    rows.extend(decided.unset.iter().map(|name| ("Drops", name.clone())));
    let lines: String = rows
        .iter()
        .map(|(label, value)| format!("    {:<11}{}\n", format!("{label}:"), one_line(value, 1000)))
        .collect();
    format!("  Container {}\n{lines}", one_line(&decided.name, 63))
}
