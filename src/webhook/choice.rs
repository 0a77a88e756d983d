//! Chooses one container's device, and says why.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;

use super::alphafold3;
use super::offers::{Offers, Pick};
use super::subject::Subject;
use super::treatment::Treatment;
use crate::api::names::{self, Mode, Resource};
use crate::frameworks::{Framework, openpi};
use crate::sizing::{self, Limits, Need};
use crate::units::{Mib, parse_quantity};

#[derive(Clone, Debug, PartialEq)]
pub enum Grant {
    /// What it asked for, and its own device variables.
    Unchanged,
    /// The profile that it named, with that profile's memory where it is known.
    AsNamed(Option<Mib>),
    FullCard(Pick),
    Sized {
        pick: Pick,
        need: Mib,
    },
    /// A full card that is too small, with unified memory.
    Spill {
        pick: Pick,
        need: Mib,
    },
    NoGpu,
}

#[derive(Clone, Debug)]
pub struct Choice {
    pub grant: Grant,
    pub why: String,
}

pub struct Question<'a> {
    pub subject: &'a Subject<'a>,
    pub need: Need,
    pub will_retry: bool,
    /// The part of a device that the program lets itself use.
    pub pool_share: f64,
    pub default_memory: Option<Mib>,
    pub deadline_seconds: Option<u64>,
}

impl Grant {
    pub fn pick(&self) -> Option<&Pick> {
        match self {
            Self::FullCard(pick) | Self::Sized { pick, .. } | Self::Spill { pick, .. } => Some(pick),
            Self::Unchanged | Self::AsNamed(_) | Self::NoGpu => None,
        }
    }

    /// Only enforce mode changes a device.
    pub fn within(&self, mode: Mode) -> &Self {
        if mode == Mode::Enforce { self } else { &Self::Unchanged }
    }

    pub fn resource<'a>(&'a self, asked: &'a Resource) -> Option<&'a Resource> {
        (*self != Self::NoGpu).then(|| self.pick().map_or(asked, |pick| &pick.resource))
    }
}

impl Choice {
    pub fn unchanged(why: impl Into<String>) -> Self {
        Self { grant: Grant::Unchanged, why: why.into() }
    }

    pub fn full_card(offers: &Offers, why: String) -> Self {
        match offers.full_card(None) {
            Some(pick) => Self { grant: Grant::FullCard(pick), why },
            None => Self::unchanged(format!("{why}, and no node that it may use offers a full card")),
        }
    }
}

pub fn choose(question: &Question, offers: &Offers) -> Choice {
    let Question { subject, need, .. } = *question;
    let published = || {
        let need =
            openpi::published_need(&subject.program).filter(|_| subject.framework == Some(Framework::Openpi));
        need.map(|need| format!("; OpenPI's authors give more than {need}")).unwrap_or_default()
    };
    let by_default = |why: &str| {
        let memory = question.default_memory?.times(1.0 / question.pool_share);
        Some(fit(question, offers, memory, format!("{why}, so it gets the namespace's default")))
    };
    match subject.treatment {
        Treatment::Keep(why) => Choice::unchanged(why),
        Treatment::NeedsNoGpu => {
            Choice { grant: Grant::NoGpu, why: "AlphaFold 3 runs no inference on a GPU here".into() }
        }
        Treatment::NamesProfile => Choice {
            grant: Grant::AsNamed(offers.smallest(&subject.asked)),
            why: "it names that profile".into(),
        },
        _ if offers.is_empty() => Choice::unchanged("migfit knows of no GPU on a node that it may use"),
        Treatment::FullCard(why) => Choice::full_card(offers, why.into()),
        Treatment::Declared(memory) => {
            let why = format!("it declares {memory} in {}", names::MEMORY);
            fit(question, offers, memory.times(1.0 / question.pool_share), why)
        }
        Treatment::NeverFromHistory(why) => by_default(why).unwrap_or_else(|| {
            Choice::full_card(offers, format!("{why}, so only {} can size it", names::MEMORY))
        }),
        Treatment::AdviceOnly(why) => {
            let advice = need.memory.map(|memory| {
                format!("; {}, which suggests {}: {}", need.evidence, names::MEMORY, memory.quantity())
            });
            Choice::full_card(offers, format!("{why}{}", advice.unwrap_or_else(published)))
        }
        Treatment::FromHistory => match need.memory {
            Some(memory) => fit(question, offers, memory, need.evidence.to_string()),
            None => alphafold3::choose_unproved(question, offers).unwrap_or_else(|| {
                Choice::full_card(
                    offers,
                    format!("{}, so this run measures it{}", need.evidence, published()),
                )
            }),
        },
    }
}

pub fn fit(question: &Question, offers: &Offers, need: Mib, mut why: String) -> Choice {
    let Subject { history, inputs, .. } = question.subject;
    let slices = offers.slices();
    let most_sms = slices.iter().map(|slice| slice.sm_count).max().unwrap_or(0);
    let work = sizing::work_in_sm_seconds(&history.runs, inputs.size, most_sms);
    let sms_for_deadline =
        work.zip(question.deadline_seconds).map_or(0, |(work, seconds)| work.div_ceil(seconds.max(1)));
    let by_compute = Limits { compute_slices: inputs.min_compute.unwrap_or(0), sm_count: 0 };
    let by_deadline = Limits { sm_count: sms_for_deadline.try_into().unwrap_or(u32::MAX), ..by_compute };
    let [smallest, with_compute, chosen] =
        [Limits::default(), by_compute, by_deadline].map(|least| sizing::choose(need, least, &slices));
    if with_compute != smallest {
        why += &format!(", and {} rules out smaller slices", names::MIN_COMPUTE);
    }
    if chosen != with_compute {
        why += ", and on a smaller slice it could miss its deadline";
    }
    let slice =
        chosen.map(|slice| Pick { resource: Resource::Slice(slice.profile.clone()), memory: slice.memory });
    match slice.or_else(|| offers.full_card(Some(need))) {
        Some(pick) if pick.memory >= need => Choice { grant: Grant::Sized { pick, need }, why },
        _ => alphafold3::spill(question.subject, offers, need, &why).unwrap_or_else(|| {
            Choice::full_card(
                offers,
                format!("no device that it may use has the {need} that it needs ({why})"),
            )
        }),
    }
}

/// Quota is counted after mutation, so a new name could slip past a limit, or run into one.
pub fn quota_objection(quotas: &[Arc<ResourceQuota>], resource: &Resource) -> Option<String> {
    let limit = |quota: &ResourceQuota, resource: &Resource| {
        parse_quantity(&quota.spec.as_ref()?.hard.as_ref()?.get(&format!("requests.{resource}"))?.0)
    };
    resource.profile()?;
    if let Some(quota) = quotas.iter().find(|quota| limit(quota, resource) == Some(0.0)) {
        return Some(format!("ResourceQuota {} allows no {resource}", quota.name_any()));
    }
    let unlimited = quotas.iter().all(|quota| limit(quota, resource).is_none());
    let quota = quotas.iter().find(|quota| unlimited && limit(quota, &Resource::Card).is_some())?;
    Some(format!("ResourceQuota {} limits {} but not {resource}", quota.name_any(), Resource::Card))
}
