//! Why a container got its device. Each reason is displayed as the end of a sentence.

use std::fmt;

use super::eligibility::{Doubt, FullCardCause, KeepCause, Unpredictable};
use super::quota::QuotaObjection;
use super::requirement::AfterFailure;
use crate::device::{Resource, Shares};
use crate::frameworks::SizeEstimate;
use crate::sizing::Evidence;
use crate::units::Mib;

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    // What the pod is.
    Kept(KeepCause),
    /// In its framework's words.
    NeedsNoGpu(&'static str),
    NamesProfile,
    NeedsFullCard(FullCardCause),
    Declared(Mib),
    Unpredictable(Unpredictable),
    NamespaceDefault(Unpredictable),
    NothingDeclared(Unpredictable),
    /// Its runs suggest a need, but the next one may differ.
    AdviceOnly {
        doubt: Doubt,
        evidence: Evidence,
        memory: Mib,
    },
    /// As that, before any run suggests one.
    NoAdviceYet {
        doubt: Doubt,
        published: Option<&'static str>,
    },

    // What its runs showed.
    Measured(Evidence),
    Measuring {
        evidence: Evidence,
        published: Option<&'static str>,
    },
    Related(Evidence),
    AfterFailure(AfterFailure),
    Estimated(SizeEstimate),
    SometimesOutOfMemory {
        on: Mib,
    },
    DoesNotFit {
        on: Mib,
    },

    // What the cluster allows.
    NoKnownGpu,
    Pinned,
    Quota(QuotaObjection),

    // These add to the reason that they hold.
    Outgrown(Box<Reason>, Mib),
    FailedOnLess(Box<Reason>, Mib),
    CouldShareHistory(Box<Reason>),
    MinMemory(Box<Reason>),
    TooSlowOnLess(Box<Reason>, SpeedLimit),
    NoDeviceLargeEnough(Box<Reason>, Mib),
    NoFullCard(Box<Reason>),
    PinNotOffered(Box<Reason>, String),
    MaxMemory(Box<Reason>, Mib),
    ChargedByKueue(Box<Reason>),
    AdmittedForLess(Box<Reason>, Shares),
    /// `least` is the least device that fits, where the pod got another.
    ByLoad {
        memory: Box<Reason>,
        cause: LoadCause,
        least: Option<Resource>,
    },
}

/// Why a pod got this one of the devices that fit it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoadCause {
    SpareCards { empty: usize, cards: usize },
    WorthTheWait { busy_share: f64 },
    MostWork { busy_share: f64 },
    LongQueue,
    AsFast,
    Free,
    Quota,
    KueueQuota,
    NoPreemption,
    LeastPreemption,
}

/// What rules out a slice that has enough memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpeedLimit {
    MinCompute,
    VideoDecoder,
    MaxSlowdown,
    Deadline,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let aside = |text: &Option<&str>| text.map(|text| format!("; {text}")).unwrap_or_default();
        match self {
            Self::Kept(cause) => cause.fmt(f),
            Self::NeedsNoGpu(why) => f.write_str(why),
            Self::NamesProfile => f.write_str("it names that profile"),
            Self::NeedsFullCard(cause) => cause.fmt(f),
            Self::Declared(memory) => write!(f, "it declares {memory} in migfit.io/memory"),
            Self::Unpredictable(kind) => kind.fmt(f),
            Self::NamespaceDefault(kind) => write!(f, "{kind}, so it gets the namespace's default"),
            Self::NothingDeclared(kind) => {
                write!(f, "{kind}, so only migfit.io/memory can size it")
            }
            Self::AdviceOnly {
                doubt,
                evidence,
                memory,
            } => {
                write!(
                    f,
                    "{doubt}; {evidence}, which suggests migfit.io/memory: {}",
                    memory.quantity()
                )
            }
            Self::NoAdviceYet { doubt, published } => {
                let remedy = match doubt {
                    Doubt::Server => Some("it can shrink once its namespace has migfit.io/shrink-servers"),
                    Doubt::MovingTag | Doubt::FetchedCode | Doubt::UnreadConfigMap => Some("with migfit.io/workload its runs would count"),
                    _ => None,
                };
                write!(f, "{doubt}{}{}", aside(&remedy), aside(published))
            }

            Self::Measured(evidence) => evidence.fmt(f),
            Self::Measuring {
                evidence,
                published,
            } => {
                write!(f, "{evidence}, so this run measures it{}", aside(published))
            }
            Self::Related(evidence) => write!(f, "related runs agree, and {evidence}"),
            Self::AfterFailure(AfterFailure::Unexplained) => f.write_str("a run failed on a smaller device, perhaps for want of memory, so this run measures it again"),
            Self::AfterFailure(AfterFailure::LastTry) => f.write_str("a pod of its Job failed on a smaller device, and there may be no further retry"),
            Self::Estimated(SizeEstimate { size, unit, .. }) => {
                write!(
                    f,
                    "that is an estimate for {size} {unit}, which no run has measured"
                )
            }
            Self::SometimesOutOfMemory { on } => {
                write!(f, "it has both succeeded and run out of memory on {on}")
            }
            Self::DoesNotFit { on } => write!(
                f,
                "it does not fit, for a run was out of memory on {on}, and it may use no larger device"
            ),

            Self::NoKnownGpu => f.write_str("migfit knows of no GPU on a node that it may use"),
            Self::Pinned => f.write_str("its GpuWorkload pins that profile"),
            Self::Quota(objection) => objection.fmt(f),

            Self::Outgrown(reason, on) => write!(f, "{reason}, but a run was out of memory on {on}"),
            Self::FailedOnLess(reason, on) => write!(f, "{reason}, but it has failed on {on}"),
            Self::CouldShareHistory(reason) => write!(f, "{reason}; with one migfit.io/workload, it and its related runs would share a history"),
            Self::MinMemory(reason) => write!(f, "{reason}, but its GpuWorkload sets minMemory"),
            Self::TooSlowOnLess(reason, limit) => write!(f, "{reason}, and {limit}"),
            Self::NoDeviceLargeEnough(reason, need) => {
                write!(
                    f,
                    "no device that it may use has the {need} that it needs ({reason})"
                )
            }
            Self::NoFullCard(reason) => {
                write!(
                    f,
                    "{reason}, and no node that it may use offers a full card"
                )
            }
            Self::PinNotOffered(reason, profile) => write!(
                f,
                "{reason}; no node that it may use offers {profile}, which its GpuWorkload pins"
            ),
            Self::MaxMemory(reason, most) => {
                write!(f, "its GpuWorkload's maxMemory is {most}, though {reason}")
            }
            Self::ChargedByKueue(reason) => {
                write!(f, "{reason}; Kueue has charged a whole GPU for it")
            }
            Self::AdmittedForLess(reason, paid) => write!(
                f,
                "{reason}; Kueue has admitted it for only {paid}, so it waits to be requeued"
            ),
            Self::ByLoad {
                memory,
                cause,
                least,
            } => {
                let Some(least) = least else {
                    return write!(f, "{memory}, and {cause}");
                };
                let least = least.profile().unwrap_or("a whole card");
                let when = match cause {
                    LoadCause::SpareCards { .. } => " when pods wait",
                    _ => "",
                };
                write!(f, "{cause}; it fits {least}{when}, since {memory}")
            }
        }
    }
}

impl fmt::Display for LoadCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at = |share: f64| format!("with {:.0}% of the cards held or asked for", share * 100.0);
        match *self {
            Self::SpareCards { cards: 1, .. } => f.write_str("the card is free"),
            Self::SpareCards { empty: 1, cards } => write!(f, "1 of {cards} cards is free"),
            Self::SpareCards { empty, cards } => write!(f, "{empty} of {cards} cards are free"),
            Self::WorthTheWait { busy_share } => {
                write!(f, "{}, that is worth the wait", at(busy_share))
            }
            Self::MostWork { busy_share } => {
                write!(f, "{}, that gets the most work through", at(busy_share))
            }
            Self::LongQueue => f.write_str(
                "with enough pods to fill its quota in Kueue, that gets the most work through",
            ),
            Self::AsFast => f.write_str("it runs about as fast there as on a full card"),
            Self::NoPreemption => f.write_str("it can start there without preempting a pod"),
            Self::LeastPreemption => f.write_str("that takes the least preemption"),
            Self::Free => f.write_str("that card is free"),
            Self::Quota => f.write_str("that is what its namespace's quota has room for"),
            Self::KueueQuota => f.write_str("that is what its quota in Kueue allows"),
        }
    }
}

impl fmt::Display for SpeedLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MinCompute => "migfit.io/min-compute rules out smaller slices",
            Self::VideoDecoder => "smaller slices may have no video decoder",
            Self::MaxSlowdown => "its maxSlowdown rules out smaller slices",
            Self::Deadline => "on a smaller slice it could miss its deadline",
        })
    }
}

impl fmt::Display for KeepCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SeveralGpus => "it asks for several GPUs",
            Self::Sharded => "it shards its model over several GPUs (fsdp_devices)",
            Self::Rank => {
                "it is a rank of a distributed job, and slices have no peer-to-peer links"
            }
            Self::Graphics => "it needs graphics, which MIG slices do not offer",
            Self::EveryCapability => "its NVIDIA_DRIVER_CAPABILITIES=all includes graphics, which MIG slices do not offer (if it needs none, set migfit.io/memory)",
            Self::VideoEncoder => "it encodes video, for which most cards with MIG have no engine",
            Self::OtherPlugin => "it is meant for another GPU plugin, such as HAMi",
            Self::InheritsVisibleDevices => {
                "its envFrom sets NVIDIA_VISIBLE_DEVICES, which could reach other people's slices"
            }
            Self::Privileged => "it is privileged, so it sees every GPU",
            Self::NamesNode => "it names its node, so it would not wait for a slice to be carved",
            Self::KueueTopology => "Kueue's topology-aware scheduling places it by its request as written",
            Self::KueueCountsOnlyCards => "its ClusterQueue covers neither slices nor migfit.io/gpu-shares",
            Self::KueueFlavors => "Kueue has yet to choose among flavors whose devices differ",
        })
    }
}

impl fmt::Display for FullCardCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::UnifiedMemory => "it asks for unified memory",
            Self::KueuePodGroup => {
                "it is in a pod group, whose pods Kueue charges alike, so each pays full price"
            }
            Self::UnreadableWorkload => "its GpuWorkload cannot be read",
            Self::NoRoomForEachContainer => {
                "no node could hold a slice of its own for each of the pod's containers"
            }
        })
    }
}

impl fmt::Display for Unpredictable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Notebook => "it is a notebook",
            Self::Shell => "it is kept alive for a shell",
            Self::Worker => "it is a worker, which runs whatever it is sent",
            Self::FillsDevice => "it fills a share of any device with its cache",
            Self::ScalesBatch => "it scales its batch to any device",
        })
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Server => "it is a server (restartPolicy Always), whose peak follows its traffic",
            Self::HiddenInput => "its input is hidden and it has no migfit.io/size",
            Self::UnreadConfigMap => {
                "a ConfigMap that it uses was not found, so its work is unknown"
            }
            Self::FetchedCode => "it fetches code as it starts, so earlier runs prove nothing",
            Self::MovingTag => "its image tag can move, so earlier runs prove nothing",
        })
    }
}
