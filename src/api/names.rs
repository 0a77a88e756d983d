//! Names that users and other tools depend on.

use strum::{Display, EnumString};

pub const PREFIX: &str = "migfit.io/";

pub const MIG_LABEL: &str = "migfit.io/mig";
/// The value of that label under which the agent hands the cards back.
pub const RESTORE: &str = "restore";
pub const WHOLE_CARDS_LABEL: &str = "migfit.io/whole-cards";
pub const MODE_LABEL: &str = "migfit.io/mode";
pub const DEFAULT_MEMORY: &str = "migfit.io/default-memory";
pub const POLICY: &str = "migfit.io/policy";
pub const MAX_SLOWDOWN: &str = "migfit.io/max-slowdown";
pub const SHRINK_SERVERS: &str = "migfit.io/shrink-servers";
pub const JAX_CACHE: &str = "migfit.io/jax-cache";
/// The chart puts it on migfit's own pods.
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";

pub const WORKLOAD: &str = "migfit.io/workload";
pub const SIZE: &str = "migfit.io/size";
pub const MEMORY: &str = "migfit.io/memory";
pub const MIN_COMPUTE: &str = "migfit.io/min-compute";
pub const FRAMEWORK: &str = "migfit.io/framework";
pub const PROBE: &str = "migfit.io/probe";

pub const DECISION: &str = "migfit.io/decision";
pub const SLICE: &str = "migfit.io/slice";
pub const PEAK: &str = "migfit.io/peak";
pub const ADMITTED: &str = "migfit.io/admitted";
/// On a waiting pod: migfit is about to delete it, so that its owner makes another.
pub const REPLACING: &str = "migfit.io/replacing";

/// On a Job: an earlier release has suspended it, and owes it a resumption.
pub const RESUME: &str = "migfit.io/resume";
/// On a Job: how many of its waiting pods have been replaced.
pub const REMADE: &str = "migfit.io/remade";
/// The condition of a pod that replaces another. Its time is when the first joined the queue.
pub const QUEUED: &str = "migfit.io/Queued";

/// The resource in which a Kueue quota counts cards and slices alike.
pub const GPU_SHARES: &str = "migfit.io/gpu-shares";
/// In a Kueue Workload's overhead. Kueue's configuration turns each into one share less.
pub const REBATE: &str = "migfit.io/rebate";
/// On a Kueue Workload: its price and the reason, in words.
pub const PRICE: &str = "migfit.io/price";
/// On a Kueue Workload: what migfit remembers of it.
pub const PRICING: &str = "migfit.io/pricing";
/// The scheduling gate of a pod that needs more than Kueue has admitted it for.
pub const REQUEUE_GATE: &str = "migfit.io/requeue";

pub const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
pub const NVIDIA_VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
pub const PYTHONPATH: &str = "PYTHONPATH";

/// Where the device plugin mounts the probe. At the root, no read-only volume of the pod's can lie above it.
pub const PROBE_FOLDER: &str = "/migfit-probe";

/// Each mode does all that the ones before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    Off,
    Observe,
    Measure,
    Enforce,
}

impl Mode {
    pub fn from_label(value: &str) -> Option<Self> {
        value.parse().ok()
    }
}

/// The node label that hands a node's cards to migfit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum MigPolicy {
    Keep,
    Enable,
    Auto,
}

impl MigPolicy {
    pub fn from_label(value: &str) -> Option<Self> {
        value.parse().ok()
    }
}

/// Whether the text can name an object: a DNS label.
pub fn is_object_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len())
        && text.chars().all(allowed)
        && !text.starts_with('-')
        && !text.ends_with('-')
}

/// A DNS subdomain, in which Kubernetes lets a part be of any length. It is safe in a URL.
pub fn is_subdomain_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let mut parts = text.split('.');
    text.len() <= 253 && parts.all(|part| !part.is_empty() && part.chars().all(allowed))
}

/// Ten hex digits that stand for the text in a name.
pub fn short_hash(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest
        .as_ref()
        .iter()
        .take(5)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
