//! Chooses one container's device, and says why.

use super::subject::Subject;
use super::treatment::Treatment;
use super::{alphafold3, limits};
use crate::api::names::{self, Mode};
use crate::cluster::offers::{Offers, Pick};
use crate::device::Resource;
use crate::frameworks::{Framework, openpi};
use crate::sizing::{self, Limits, Need, Outcome};
use crate::units::Mib;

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
    /// What its GpuWorkload's spec demands, whatever the need.
    Held(Pick),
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
            Self::FullCard(pick)
            | Self::Held(pick)
            | Self::Sized { pick, .. }
            | Self::Spill { pick, .. } => Some(pick),
            Self::Unchanged | Self::AsNamed(_) | Self::NoGpu => None,
        }
    }

    /// Only enforce mode changes a device.
    pub fn within(&self, mode: Mode) -> &Self {
        if mode == Mode::Enforce {
            self
        } else {
            &Self::Unchanged
        }
    }

    pub fn resource<'a>(&'a self, asked: &'a Resource) -> Option<&'a Resource> {
        (*self != Self::NoGpu).then(|| self.pick().map_or(asked, |pick| &pick.resource))
    }
}

impl Choice {
    pub fn unchanged(why: impl Into<String>) -> Self {
        Self {
            grant: Grant::Unchanged,
            why: why.into(),
        }
    }

    pub fn full_card(offers: &Offers, why: String) -> Self {
        match offers.full_card(None) {
            Some(pick) => Self {
                grant: Grant::FullCard(pick),
                why,
            },
            None => Self::unchanged(format!(
                "{why}, and no node that it may use offers a full card"
            )),
        }
    }
}

pub fn choose(question: &Question, offers: &Offers) -> Choice {
    let subject = question.subject;
    let choice = match subject.treatment {
        Treatment::Keep(why) => return Choice::unchanged(why),
        Treatment::NeedsNoGpu => {
            return Choice {
                grant: Grant::NoGpu,
                why: "AlphaFold 3 runs no inference on a GPU here".into(),
            };
        }
        Treatment::NamesProfile => {
            return Choice {
                grant: Grant::AsNamed(offers.smallest(&subject.asked)),
                why: "it names that profile".into(),
            };
        }
        _ if offers.is_empty() => {
            return Choice::unchanged("migfit knows of no GPU on a node that it may use");
        }
        Treatment::FullCard(why) => return Choice::full_card(offers, why.into()),
        Treatment::Declared(memory) => {
            let why = format!("it declares {memory} in {}", names::MEMORY);
            return fit(
                question,
                offers,
                memory.times(1.0 / question.pool_share),
                why,
            );
        }
        Treatment::NeverFromHistory(why) => by_default(question, offers, why),
        Treatment::AdviceOnly(why) => {
            too_large(question, offers).unwrap_or_else(|| advise(question, offers, why))
        }
        Treatment::FromHistory => {
            too_large(question, offers).unwrap_or_else(|| from_history(question, offers))
        }
    };
    limits::impose(&subject.history.limits, choice, offers)
}

fn by_default(question: &Question, offers: &Offers, why: &str) -> Choice {
    match question.default_memory {
        Some(memory) => {
            let why = format!("{why}, so it gets the namespace's default");
            fit(
                question,
                offers,
                memory.times(1.0 / question.pool_share),
                why,
            )
        }
        // Nothing is measured here, so it need not wait for the largest.
        None => match offers.full_card(Some(Mib(0))) {
            Some(pick) => Choice {
                grant: Grant::FullCard(pick),
                why: format!("{why}, so only {} can size it", names::MEMORY),
            },
            None => Choice::full_card(offers, why.into()),
        },
    }
}

fn published_advice(subject: &Subject) -> String {
    let need = openpi::published_need(&subject.program)
        .filter(|_| subject.framework == Some(Framework::Openpi));
    need.map(|need| format!("; OpenPI's authors give more than {need}"))
        .unwrap_or_default()
}

fn advise(Question { subject, need, .. }: &Question, offers: &Offers, why: &str) -> Choice {
    let advice = need.memory.map(|memory| {
        format!(
            "; {}, which suggests {}: {}",
            need.evidence,
            names::MEMORY,
            memory.quantity()
        )
    });
    Choice::full_card(
        offers,
        format!(
            "{why}{}",
            advice.unwrap_or_else(|| published_advice(subject))
        ),
    )
}

fn from_history(question: &Question, offers: &Offers) -> Choice {
    let Question { subject, need, .. } = question;
    if subject
        .history
        .in_doubt
        .iter()
        .any(|size| *size <= subject.inputs.size)
    {
        return Choice::full_card(
            offers,
            "a run failed and its launcher hid why, so this run measures it again".into(),
        );
    }
    alphafold3::choose_unproved(question, offers).unwrap_or_else(|| match need.memory {
        Some(memory) => fit(question, offers, memory, need.evidence.to_string()),
        None => Choice::full_card(
            offers,
            format!(
                "{}, so this run measures it{}",
                need.evidence,
                published_advice(subject)
            ),
        ),
    })
}

/// After a run that was out of memory on the largest device, there is nothing left to try.
fn too_large(Question { subject, need, .. }: &Question, offers: &Offers) -> Option<Choice> {
    let floor = need.floor.filter(|floor| offers.has_none_above(*floor))?;
    let mut since_then = subject
        .history
        .runs
        .iter()
        .rev()
        .take_while(|run| run.outcome != Outcome::OutOfMemory);
    if since_then
        .any(|run| run.outcome.is_success() && !run.unified && run.size >= subject.inputs.size)
    {
        return Some(Choice::full_card(
            offers,
            format!("it has both succeeded and run out of memory on {floor}"),
        ));
    }
    let why = format!(
        "it does not fit, for a run was out of memory on {floor}, and it may use no larger device"
    );
    Some(
        alphafold3::spill_beyond(subject, offers, floor, &why)
            .unwrap_or_else(|| Choice::full_card(offers, why)),
    )
}

pub fn fit(question: &Question, offers: &Offers, mut need: Mib, mut why: String) -> Choice {
    let Subject {
        history, inputs, ..
    } = question.subject;
    if let Some(least) = history
        .limits
        .min_memory
        .filter(|least| *least > need && inputs.memory.is_none())
    {
        (need, why) = (least, format!("{why}, but its GpuWorkload sets minMemory"));
    }
    let slices = offers.slices();
    let most_sms = slices.iter().map(|slice| slice.sm_count).max().unwrap_or(0);
    let work = sizing::work_in_sm_seconds(&history.runs, inputs.size, most_sms);
    let sms_for_deadline = work
        .zip(question.deadline_seconds)
        .map_or(0, |(work, seconds)| work.div_ceil(seconds.max(1)));
    let by_compute = Limits {
        compute_slices: inputs.min_compute.unwrap_or(0),
        sm_count: 0,
    };
    let by_slowdown = Limits {
        sm_count: limits::least_sms(&history.limits, &slices),
        ..by_compute
    };
    let by_deadline = Limits {
        sm_count: sms_for_deadline
            .try_into()
            .unwrap_or(u32::MAX)
            .max(by_slowdown.sm_count),
        ..by_compute
    };
    let mut chosen = sizing::choose(need, Limits::default(), &slices);
    for (least, reason) in [
        (by_compute, "migfit.io/min-compute rules out smaller slices"),
        (
            by_slowdown,
            "its GpuWorkload's maxSlowdown rules out smaller slices",
        ),
        (by_deadline, "on a smaller slice it could miss its deadline"),
    ] {
        if std::mem::replace(&mut chosen, sizing::choose(need, least, &slices)) != chosen {
            why += &format!(", and {reason}");
        }
    }
    match chosen
        .map(Pick::from)
        .or_else(|| offers.full_card(Some(need)))
    {
        Some(pick) if pick.memory >= need => Choice {
            grant: Grant::Sized { pick, need },
            why,
        },
        _ => inputs
            .memory
            .and_then(|_| alphafold3::spill(question.subject, offers, need, &why))
            .unwrap_or_else(|| {
                Choice::full_card(
                    offers,
                    format!("no device that it may use has the {need} that it needs ({why})"),
                )
            }),
    }
}
