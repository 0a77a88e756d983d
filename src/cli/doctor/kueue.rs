//! Finds where migfit, Kueue's configuration and its queues do not match, which makes Jobs wait for ever.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;

use super::finding::{Finding, or_ok};
use super::gather::Installation;
use crate::api::kueue::{self, ClusterQueue, ResourceFlavor};
use crate::api::names::{GPU_SHARES, REBATE};
use crate::cli::cluster::{if_allowed, if_available, list, list_matching};
use crate::cli::kueue::transformations;
use crate::cli::table::count;
use crate::cluster::kueue::{PodSetSummary, Queues, Unsuitable, WorkloadSummary};
use crate::device::{Prices, Resource, Shares};

const CHECK: &str = "kueue";
const CONFIG_MAP: &str = "kueue-manager-config";
const CONFIG_KEY: &str = "controller_manager_config.yaml";
const ADD_TRANSFORMATIONS: &str = "Put what `kubectl migfit kueue transformations` prints into Kueue's configuration, and restart Kueue.";

#[derive(Default)]
pub struct KueueObjects {
    pub queues: Vec<Arc<ClusterQueue>>,
    pub flavors: Vec<Arc<ResourceFlavor>>,
    pub workloads: Vec<WorkloadSummary>,
    /// The text of its configuration file, if that was found.
    pub configuration: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Configuration {
    resources: ResourceSettings,
    feature_gates: BTreeMap<String, bool>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ResourceSettings {
    exclude_resource_prefixes: Vec<String>,
    transformations: Vec<Transformation>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Transformation {
    input: String,
    strategy: String,
    outputs: BTreeMap<String, Quantity>,
}

/// Absent if the cluster has no Kueue, or the user may not list its queues.
pub async fn read(client: &Client) -> Result<Option<KueueObjects>> {
    let Some(queues) = if_available(list(Api::all(client.clone())).await)? else {
        return Ok(None);
    };
    let flavors = if_allowed(list(Api::all(client.clone())).await)?.unwrap_or_default();
    let by_name = ListParams::default().fields(&format!("metadata.name={CONFIG_MAP}"));
    let found = list_matching(Api::<ConfigMap>::all(client.clone()), &by_name).await;
    // Anyone can make one of that name, so with several none is trusted, unless one is in Kueue's usual namespace.
    let mut found = if_allowed(found)?.unwrap_or_default();
    if found.len() > 1 {
        found.retain(|it| it.metadata.namespace.as_deref() == Some("kueue-system"));
    }
    Ok(Some(KueueObjects {
        queues: queues.into_iter().map(Arc::new).collect(),
        flavors: flavors.into_iter().map(Arc::new).collect(),
        workloads: if_allowed(list(Api::all(client.clone())).await)?.unwrap_or_default(),
        configuration: found.pop().and_then(|it| it.data?.remove(CONFIG_KEY)),
    }))
}

pub fn check(installed: &Installation) -> Vec<Finding> {
    let webhooks = installed
        .webhook
        .iter()
        .flat_map(|it| &it.webhooks)
        .flatten();
    let rules = webhooks.flat_map(|webhook| &webhook.rules).flatten();
    let mut groups = rules.flat_map(|rule| &rule.api_groups).flatten();
    let is_enabled = groups.any(|group| group == kueue::GROUP);
    let Some(objects) = &installed.kueue else {
        let finding = Finding::warning(
            CHECK,
            format!(
                "kueue.enabled is set, but no ClusterQueue of {} can be listed",
                kueue::API_VERSION
            ),
            "Install Kueue 0.19 or later, or set kueue.enabled=false.",
        );
        return is_enabled.then_some(finding).into_iter().collect();
    };
    let statuses = installed.statuses.values();
    let prices = Prices::new(statuses.clone().flat_map(|status| &status.models));
    let cards = statuses.map(|status| status.cards.len() as u32).sum();
    let queues = Queues::new(
        &[],
        objects.queues.clone(),
        objects.flavors.clone(),
        prices.clone().into(),
        Shares::CARD.times(cards),
    );
    let configuration: Option<Configuration> =
        (objects.configuration.as_deref()).and_then(|text| serde_saphyr::from_str(text).ok());
    let has_shares = objects.queues.iter().any(|it| it.covers(GPU_SHARES));
    let replaces_cards = configuration.as_ref().map(Configuration::replaces_cards);

    let mut found = Vec::new();
    if has_shares || replaces_cards == Some(true) {
        found.extend(of_configuration(configuration.as_ref(), &prices));
    }
    for queue in &objects.queues {
        found.extend(of_queue(queue, &queues, replaces_cards == Some(true)));
    }
    found.extend(of_workloads(&objects.workloads, is_enabled, &prices));
    if !(is_enabled && has_shares) {
        found.push(Finding::warning(
            CHECK,
            "Kueue charges a whole GPU for a Job that runs on a slice, so no more Jobs run at once",
            if is_enabled {
                "Give Kueue the configuration and the quota that `kubectl migfit kueue` prints."
            } else {
                "Set the chart value kueue.enabled=true, and give Kueue what `kubectl migfit kueue` prints."
            },
        ));
    }
    or_ok(
        found,
        CHECK,
        format!("its configuration and queues count {GPU_SHARES}"),
    )
}

impl Configuration {
    fn transformation(&self, input: &str) -> Option<&Transformation> {
        let mut all = self.resources.transformations.iter();
        all.find(|transformation| transformation.input == input)
    }

    fn replaces_cards(&self) -> bool {
        self.transformation(&Resource::Card.to_string())
            .is_some_and(|it| it.strategy == "Replace" && it.outputs.contains_key(GPU_SHARES))
    }

    fn turns(&self, input: &str, shares: i64) -> bool {
        let mut excluded = self.resources.exclude_resource_prefixes.iter();
        let is_right = |it: &Transformation| {
            let output = it.outputs.get(GPU_SHARES);
            it.strategy == "Replace" && output.is_some_and(|it| it.0.parse() == Ok(shares))
        };
        !excluded.any(|prefix| input.starts_with(prefix))
            && self.transformation(input).is_some_and(is_right)
    }
}

fn of_configuration(configuration: Option<&Configuration>, prices: &Prices) -> Vec<Finding> {
    let Some(configuration) = configuration else {
        return vec![Finding::warning(
            CHECK,
            format!(
                "cannot read Kueue's configuration from a ConfigMap {CONFIG_MAP}, so it is not checked"
            ),
            "Compare it with what `kubectl migfit kueue transformations` prints.",
        )];
    };
    let mut wrong = transformations(prices);
    wrong.retain(|(input, shares)| !configuration.turns(input, *shares));
    let wrong: Vec<_> = wrong.into_iter().map(|(input, _)| input).collect();
    let mut found = Vec::new();
    if !wrong.is_empty() {
        let message = format!(
            "Kueue's configuration does not replace these by the right amount of {GPU_SHARES}, or excludes them, so Jobs are mischarged or never admitted: {}",
            wrong.join(", ")
        );
        found.push(Finding::problem(CHECK, message, ADD_TRANSFORMATIONS));
    }
    if configuration.feature_gates.get("TopologyAwareScheduling") == Some(&false) {
        found.push(Finding::problem(
            CHECK,
            "Kueue's feature gate TopologyAwareScheduling is off, so pods do not name their Workload, and can take more than it paid for",
            "Turn that gate on. No flavor has to use a topology.",
        ));
    }
    found
}

fn of_queue(queue: &ClusterQueue, queues: &Queues, replaces_cards: bool) -> Option<Finding> {
    let name = queue.name_any();
    let covers_gpus = queue.covered().any(|name| Resource::parse(name).is_some());
    if !queue.covers(GPU_SHARES) {
        return (covers_gpus && replaces_cards).then(|| {
            Finding::problem(
                CHECK,
                format!("ClusterQueue {name} does not cover {GPU_SHARES}, into which Kueue turns every GPU, so it admits no GPU Job"),
                format!("Replace its GPU quota by one for {GPU_SHARES}, with {} for each card.", Shares::CARD.0),
            )
        });
    }
    let most = queues.most_of(&name);
    match queues.check(queue) {
        Ok(()) if most < Shares::CARD => Some(Finding::warning(
            CHECK,
            format!(
                "ClusterQueue {name} can admit only {most}, so it never admits a first run, which needs a card"
            ),
            format!("Give it {} for each card.", Shares::CARD),
        )),
        Ok(()) | Err(Unsuitable::Missing(_) | Unsuitable::NoShares { .. }) => None,
        Err(unsuitable) => Some(Finding::warning(
            CHECK,
            format!("some Jobs pay full price, since {unsuitable}"),
            "Send the Jobs that could use slices to a queue without that.",
        )),
    }
}

fn of_workloads(workloads: &[WorkloadSummary], is_enabled: bool, prices: &Prices) -> Vec<Finding> {
    let those = |is_so: &dyn Fn(&WorkloadSummary) -> bool| {
        let unfinished = workloads.iter().filter(|workload| !workload.is_finished);
        let number = unfinished.filter(|workload| is_so(workload)).count();
        (number > 0).then(|| count(number, "Workload"))
    };
    let has_rebate = |set: &PodSetSummary| {
        set.rebate > Shares(0) || set.was_rebated() && set.price(prices) < set.full_price(prices)
    };
    if !is_enabled {
        let changed = those(&|it| it.is_requeuing() || it.pod_sets.iter().any(has_rebate));
        return Vec::from_iter(changed.map(|changed| {
            Finding::problem(
                CHECK,
                format!(
                    "kueue.enabled is off, but migfit has yet to take back its changes to {changed}"
                ),
                "Set kueue.enabled=true again, and follow the manual's way back.",
            )
        }));
    }
    let now = Timestamp::now();
    let refused = those(&|it| it.admitted_by.is_none() && it.lacked_transformation(now).is_some());
    let refused = refused.map(|refused| Finding::problem(
        CHECK,
        format!("in the last minutes, Kueue had no transformation for {REBATE} when it saw {refused}"),
        ADD_TRANSFORMATIONS,
    ));
    let too_large = those(&|it| {
        it.admitted_by.is_none() && it.record.as_ref().is_some_and(|it| it.exceeds_quota)
    });
    let too_large = too_large.map(|too_large| Finding::warning(
        CHECK,
        format!("the quota is too small ever to admit {too_large}"),
        "`kubectl migfit status` names them. Raise the quota, or run fewer of their pods at once.",
    ));
    refused.into_iter().chain(too_large).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::super::finding::Level::{self, *};
    use super::*;
    use crate::device::catalog;

    fn queue(resource: &str, quota: u32) -> Value {
        let flavor = json!({"name": "f", "resources": [{"name": resource, "nominalQuota": quota}]});
        let group = json!({"coveredResources": [resource], "flavors": [flavor]});
        json!({"metadata": {"name": "q"}, "spec": {"resourceGroups": [group]}})
    }

    /// `change` is merged into a cluster on which all is well. Transformations go by their input.
    fn findings(change: Value) -> Vec<Finding> {
        let model = catalog::model("a100-80gb").unwrap();
        let mut all = json!({"enabled": true, "queue": queue(GPU_SHARES, 56), "flavor": {"metadata": {"name": "f"}}, "file": {}});
        for (input, shares) in transformations(&Prices::new([&model])) {
            all["transformations"][&input] =
                json!({"input": input, "strategy": "Replace", "outputs": {GPU_SHARES: shares}});
        }
        json_patch::merge(&mut all, &change);
        let listed: Vec<_> = all["transformations"]
            .as_object()
            .into_iter()
            .flat_map(|it| it.values().cloned())
            .collect();
        if all["file"].is_object() {
            all["file"]["resources"]["transformations"] = listed.into();
        }
        let group = if all["enabled"] == true {
            kueue::GROUP
        } else {
            ""
        };
        let objects = all["queue"].is_object().then(|| KueueObjects {
            queues: vec![from_value(all["queue"].clone()).unwrap()],
            flavors: vec![from_value(all["flavor"].clone()).unwrap()],
            workloads: from_value::<Option<_>>(all["workloads"].clone())
                .unwrap()
                .unwrap_or_default(),
            configuration: all
                .get("file")
                .map(|file| serde_saphyr::to_string(file).unwrap()),
        });
        check(&Installation {
            webhook: from_value(json!({"webhooks": [{"rules": [{"apiGroups": [group]}]}]}))
                .unwrap(),
            statuses: from_value(json!({"a": {"cards": [{}, {}], "models": [model]}})).unwrap(),
            kueue: objects,
            ..Installation::default()
        })
    }

    #[test]
    fn each_mismatch_is_named() {
        let on_cards = queue("nvidia.com/gpu", 2);
        let spec = json!({"containers": [{"resources": {"limits": {"nvidia.com/gpu": 1}}}], "overhead": {REBATE: "24"}});
        let rebated = json!({"spec": {"podSets": [{"count": 1, "template": {"spec": spec}}]}});
        let mut refused = rebated.clone();
        refused["status"] = json!({"resourceRequests": [{"resources": {REBATE: "24"}}]});
        let record = json!({"podSets": {"": {"wasRebated": true}}, "exceedsQuota": true});
        let mut taken_back = rebated.clone();
        taken_back["metadata"] = json!({"annotations": {"migfit.io/pricing": record.to_string()}});
        taken_back["spec"]["podSets"][0]["template"]["spec"]["overhead"] = json!({});
        let cases: [(Value, &[(Level, &str)]); 19] = [
            (
                json!({"workloads": [taken_back]}),
                &[(Warning, "ever to admit 1 Workload")],
            ),
            (json!({}), &[(Ok, "count migfit.io/gpu-shares")]),
            (json!({"queue": null, "enabled": false}), &[]),
            (json!({"queue": null}), &[(Warning, "kueue.enabled is set")]),
            (
                json!({"queue": on_cards, "transformations": null, "enabled": false}),
                &[(Warning, "charges a whole GPU")],
            ),
            (
                json!({"queue": on_cards, "transformations": null}),
                &[(Warning, "charges a whole GPU")],
            ),
            (
                json!({"queue": on_cards}),
                &[
                    (Problem, "q does not cover"),
                    (Warning, "charges a whole GPU"),
                ],
            ),
            (
                json!({"transformations": null}),
                &[(Problem, ": nvidia.com/gpu, nvidia.com/mig-1g.10gb,")],
            ),
            (
                json!({"transformations": {REBATE: null}}),
                &[(Problem, ": migfit.io/rebate")],
            ),
            (
                json!({"transformations": {REBATE: {"outputs": {GPU_SHARES: "-1"}}}}),
                &[(Ok, "")],
            ),
            (
                json!({"transformations": {REBATE: {"strategy": null}}}),
                &[(Problem, ": migfit.io/rebate")],
            ),
            (
                json!({"transformations": {"nvidia.com/gpu": {"outputs": {GPU_SHARES: 7}}}}),
                &[(Problem, ": nvidia.com/gpu")],
            ),
            (
                json!({"file": {"resources": {"excludeResourcePrefixes": ["migfit.io"]}}}),
                &[(Problem, ": migfit.io/rebate")],
            ),
            (
                json!({"file": {"featureGates": {"TopologyAwareScheduling": false}}}),
                &[(Problem, "feature gate")],
            ),
            (json!({"file": null}), &[(Warning, "not checked")]),
            (
                json!({"queue": queue(GPU_SHARES, 2)}),
                &[(Warning, "only 2 shares")],
            ),
            (
                json!({"flavor": {"spec": {"topologyName": "t"}}}),
                &[(Warning, "topology-aware")],
            ),
            (
                json!({"workloads": [rebated, refused]}),
                &[(Problem, "when it saw 1 Workload")],
            ),
            (
                json!({"workloads": [rebated, taken_back], "enabled": false}),
                &[(Problem, "changes to 1 Workload"), (Warning, "whole GPU")],
            ),
        ];
        for (change, expected) in cases {
            let found = findings(change.clone());
            let is_it = |(found, (level, text)): (&Finding, &(Level, &str))| {
                found.level == *level && found.message.contains(text)
            };
            let matches = found.len() == expected.len() && found.iter().zip(expected).all(is_it);
            assert!(matches, "{change}: {found:#?}");
        }
    }
}
