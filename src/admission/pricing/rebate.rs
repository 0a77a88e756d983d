//! From the quotes for a Workload's templates to its overheads, its record and a sentence.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::no_rebate::NoRebate;
use super::quote::{Offer, Quote};
use crate::api::kueue::{PodSet, ResourceList, Workload};
use crate::api::names::{self, REBATE};
use crate::api::pricing::{PodSetRecord, PricingRecord};
use crate::cluster::kueue::{PodSetSummary, WorkloadSummary};
use crate::device::{Prices, Shares};
use crate::text::{one_line, without_digits};

/// What is written to a Workload.
#[derive(Debug)]
pub struct Pricing {
    pub record: PricingRecord,
    /// For each of its pod sets.
    overheads: Vec<ResourceList>,
    pub sentence: String,
}

impl Pricing {
    /// `quotes` has one for each of the summary's pod sets, and the most that its queue could admit.
    pub fn new(
        workload: &Workload,
        summary: &WorkloadSummary,
        quotes: Result<(Vec<Quote>, Shares), NoRebate>,
        prices: &Prices,
        now: Timestamp,
    ) -> Self {
        let mut pricing = Self {
            record: PricingRecord {
                has_missed_webhook: (summary.record.as_ref())
                    .is_some_and(|it| it.has_missed_webhook),
                lacked_transformation: summary.lacked_transformation(now),
                ..PricingRecord::default()
            },
            overheads: workload.spec.pod_sets.iter().map(overhead).collect(),
            sentence: String::new(),
        };
        for overhead in &mut pricing.overheads {
            overhead.remove(REBATE);
        }
        for set in &summary.pod_sets {
            let record = PodSetRecord {
                least: set.full_price(prices),
                floor: set.floor(),
                // While it was inactive, Kueue could admit no earlier version.
                was_rebated: set.was_rebated() && !summary.is_requeuing(),
            };
            pricing.record.pod_sets.insert(set.name.clone(), record);
        }
        pricing.sentence = match quotes {
            Ok((quotes, most)) => pricing.grant_all(workload, summary, &quotes, most, prices),
            Err(cause) => format!("Full price, since {cause}."),
        };
        pricing
    }

    /// Returns the sentence.
    fn grant_all(
        &mut self,
        workload: &Workload,
        summary: &WorkloadSummary,
        quotes: &[Quote],
        most: Shares,
        prices: &Prices,
    ) -> String {
        let price = |set: &PodSetSummary, offer: &Offer| {
            offer.price.max(set.floor()).min(set.full_price(prices))
        };
        let sets = || summary.pod_sets.iter().zip(quotes);
        let by_load = sets().map(|(set, quote)| price(set, &quote.by_load).times(set.pods));
        // Each pod set was allowed an equal part of the quota, and one may need more.
        let fits_by_load = by_load.sum::<Shares>() <= most;
        let mut total = Shares(0);
        let mut sentences = Vec::new();
        for (set, quote) in sets() {
            let offer = if fits_by_load {
                &quote.by_load
            } else {
                &quote.least
            };
            let (granted, full) = (price(set, offer), set.full_price(prices));
            total = total.plus(granted.times(set.pods));
            let record = self.record.pod_sets.entry(set.name.clone()).or_default();
            record.least = price(set, &quote.least).min(granted);
            record.was_rebated |= granted < full;
            self.grant(workload, &set.name, full.less(granted), quote);
            let name = Some(&*set.name).filter(|_| quotes.len() > 1);
            sentences.push(sentence(name, granted, full, offer));
        }
        self.record.exceeds_quota = total > most;
        if self.record.exceeds_quota {
            let advice = "Raise the quota, or run fewer pods at once.";
            sentences.insert(
                0,
                format!("It needs {total}, and its queue can admit only {most}. {advice}"),
            );
        }
        one_line(&sentences.join(" "), 900)
    }

    fn grant(&mut self, workload: &Workload, pod_set: &str, rebate: Shares, quote: &Quote) {
        let mut sets = workload.spec.pod_sets.iter().zip(&mut self.overheads);
        if let Some((_, overhead)) = sets.find(|(set, _)| set.name == pod_set)
            && rebate > Shares(0)
        {
            if overhead.is_empty() {
                overhead.clone_from(&quote.class_overhead);
            }
            overhead.insert(REBATE.into(), Quantity(rebate.0.to_string()));
        }
    }

    /// Not if only the figures in its reason would change, as they do with each run.
    pub fn changes(&self, workload: &Workload, summary: &WorkloadSummary) -> bool {
        let overheads = workload.spec.pod_sets.iter().map(overhead);
        summary.record.as_ref() != Some(&self.record)
            || summary.sentence.as_deref().map(without_digits)
                != Some(without_digits(&self.sentence))
            || !overheads.eq(self.overheads.iter().cloned())
    }

    /// The operations of a JSON patch.
    pub fn patch(&self, workload: &Workload, summary: &WorkloadSummary) -> Vec<Value> {
        let add = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
        let mut annotations = workload.annotations().clone();
        annotations.insert(names::PRICE.into(), self.sentence.clone());
        annotations.insert(names::PRICING.into(), json!(self.record).to_string());
        let mut operations = vec![add("/metadata/annotations", json!(annotations))];
        let sets = workload.spec.pod_sets.iter().zip(&self.overheads);
        for (number, (set, new)) in sets.enumerate() {
            let path = format!("/spec/podSets/{number}/template/spec/overhead");
            if overhead(set) == *new {
                continue;
            }
            operations.push(if new.is_empty() {
                json!({"op": "remove", "path": path})
            } else {
                add(&path, json!(new))
            });
        }
        if summary.is_requeuing() {
            operations.push(add("/spec/active", true.into()));
        }
        operations
    }
}

fn overhead(set: &PodSet) -> ResourceList {
    let spec = set.template.spec.as_ref();
    spec.and_then(|spec| spec.overhead.clone())
        .unwrap_or_default()
}

fn sentence(pod_set: Option<&str>, price: Shares, full: Shares, offer: &Offer) -> String {
    let pod = pod_set.map_or("pod".into(), |name| format!("pod of {name}"));
    let amount = if price < full {
        format!("{} of {full} for each {pod}", price.0)
    } else {
        format!("Full price, {full} for each {pod}")
    };
    if price > offer.price {
        format!("{amount}, since one of them needed more than it had paid for.")
    } else {
        format!("{amount}. {}", offer.sentence)
    }
}
