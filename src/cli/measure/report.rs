//! What a measurement means, for people.

use std::fmt::Write;

use crate::agent::metering::standalone::Measurement;
use crate::api::names;
use crate::cli::table::table;
use crate::device::{Model, catalog};
use crate::frameworks::Framework;
use crate::policy::{self, Assignment, Candidates, Limits, Requirement};
use crate::sizing::{self, Need, Outcome, Probed, Query, Run, Speeds};
use crate::units::Mib;

fn need(run: &Run) -> Need {
    sizing::need(std::slice::from_ref(run), &Query::plain(None))
}

pub fn proved_peak(measurement: Option<&Measurement>) -> Option<Mib> {
    need(&measurement?.run).evidence.measured_peak()
}

pub fn describe(measurement: Option<&Measurement>, size: Option<f64>) -> String {
    let Some(Measurement {
        run,
        seen,
        devices,
        is_by_difference,
    }) = measurement
    else {
        return "\nmigfit: no process of the command was seen on a GPU. If it runs JAX, look above for a fall to the CPU.\n".into();
    };
    let mut text = String::from("\n");
    let mut row =
        |label: &str, value: String| _ = writeln!(text, "{:<15}{value}", format!("{label}:"));
    row(
        "Peak",
        format!("{} on {}", run.peak.unwrap_or_default(), devices.join(", ")),
    );
    let framework = seen.framework.or(seen.pool_of);
    if let Some(framework) = framework {
        row("Framework", framework.to_string());
    }
    if let Some(size) = size {
        row("Size", size.to_string());
    }
    if let Some(Probed {
        live_peak,
        pool,
        fragmentation,
        outside_pool,
    }) = run.probed
    {
        row("Live peak", live_peak.to_string());
        row("Pool", format!("{pool}, and {outside_pool} outside it"));
        row(
            if run.reserved {
                "Unused"
            } else {
                "Fragmentation"
            },
            fragmentation.to_string(),
        );
    }
    if *is_by_difference {
        row(
            "Note",
            "the driver did not list the command's processes, so this is the rise in the device's memory"
                .into(),
        );
    }
    let memory = need(run)
        .memory
        .filter(|_| proved_peak(measurement).is_some() && devices.len() == 1);
    let Some(memory) = memory else {
        row(
            "Need",
            format!("unknown: {}", why_unknown(run, devices.len())),
        );
        return text;
    };
    row("Need", format!("{memory}, with a margin"));
    let fits = catalog::models()
        .into_iter()
        .map(|(key, model)| [key, device_for(memory, &model)]);
    let mut annotations = vec![format!("{}: {}", names::MEMORY, memory.quantity())];
    if let Some(framework) = framework {
        annotations.push(format!("{}: {framework}", names::FRAMEWORK));
    }
    if seen.pool_of == Some(Framework::Jax) {
        annotations.push(format!(
            "{}: \"true\"  # lets JAX preallocate; the pod must repeat any PYTHONPATH of its image",
            names::PROBE
        ));
    }
    let annotations: String = annotations
        .iter()
        .map(|line| format!("  {line}\n"))
        .collect();
    format!(
        "{text}\n{}\nannotations:\n{annotations}",
        table(["CARD", "FITS"], fits)
    )
}

fn why_unknown(run: &Run, devices: usize) -> &'static str {
    match run {
        _ if devices > 1 => "it used several GPUs; set CUDA_VISIBLE_DEVICES to measure it on one",
        Run { outcome, .. } if *outcome != Outcome::Succeeded => {
            "the command failed, so it needs at least this"
        }
        Run { unified: true, .. } => "it had unified memory, which spills to the host",
        Run { reserved: true, .. } => "it reserved its memory up front",
        _ => "the driver did not answer throughout",
    }
}

fn device_for(need: Mib, model: &Model) -> String {
    let (assignment, _) = policy::select(
        &Requirement::declared(need),
        &Speeds::default(),
        &Candidates::all_of(model),
        None,
        &Limits::default(),
    );
    let Assignment::Sized { device, .. } = assignment else {
        return "no".into();
    };
    match device
        .resource
        .profile()
        .and_then(|name| model.profile(name))
    {
        Some(profile) => format!("{}, {} to a card", profile.name, profile.max_instances),
        None => "the whole card".into(),
    }
}
