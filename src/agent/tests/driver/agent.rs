//! Cards that fail, and a driver that tells little.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::machine::{Job, control, on_driver};
use crate::agent::device_access::DeviceAccess;
use crate::agent::metering::sampler::Sampler;
use crate::agent::node_files::NodeFiles;
use crate::agent::partition::live_cards::LiveCards;
use crate::agent::tests::model::{ModelState, SMALL, TestNode, slices};
use crate::api::card_problem::CardProblem;
use crate::api::gpu_node::{CardStatus, NodeProblem, WantedCard};
use crate::cluster::supervisor::Supervisor;
use crate::device::Resource;
use crate::nvml::Driver;

const RECOVER_AFTER: Duration = Duration::from_millis(500);
const TWO: &str = "1g.10gb@0 1g.10gb@1";

struct DriverNode {
    node: TestNode,
    supervisor: Supervisor,
}

impl DriverNode {
    async fn start(label: &'static str) -> Self {
        let mut this = Self {
            node: TestNode::without_agent(0, ""),
            supervisor: Supervisor::default(),
        };
        this.node.model.change(|state| state.label = label);
        this.start_agent();
        let is_reported = |state: &ModelState| !state.gpu_node.reported_cards().is_empty();
        this.until("a report", is_reported).await;
        this
    }

    fn start_agent(&mut self) {
        // These pods are models, and need no device nodes.
        let nowhere = Path::new("/dev/null");
        let access = DeviceAccess::Envvar(NodeFiles::within(nowhere, nowhere));
        let (supervisor, trigger) = (&mut self.supervisor, self.node.model.trigger.clone());
        let sampler = Sampler::default();
        let driver = Driver::load().unwrap();
        let cards = LiveCards::new(supervisor, driver, sampler, access, trigger);
        self.node.start_agent_on(cards.unwrap(), RECOVER_AFTER);
    }

    async fn restart_agent(&mut self) {
        self.node.stop_agent().await;
        self.start_agent();
    }

    async fn until(&self, what: &str, holds: impl Fn(&ModelState) -> bool) {
        let came = timeout(Duration::from_secs(60), self.node.model.until(holds)).await;
        let (counts, gpu_node) =
            (self.node.model).with(|it| (it.counts.clone(), it.gpu_node.clone()));
        assert!(
            came.is_ok(),
            "never came: {what}; {counts:?} {:?}",
            gpu_node.reported_cards()
        );
    }

    async fn until_slices(&self, count: u32) {
        let what = format!("{count} slices on offer");
        self.until(&what, |state| state.count(SMALL) == count).await;
    }

    async fn until_whole_cards(&self, count: u32) {
        let is_so = |state: &ModelState| state.counts.get(&Resource::Card) == Some(&count);
        self.until(&format!("{count} cards on offer"), is_so).await;
    }

    /// For several times as long as a device takes to come back.
    async fn assert_no_more_than(&self, count: u32) {
        let has_more = |state: &ModelState| state.counts.values().sum::<u32>() > count;
        let came = timeout(Duration::from_secs(6), self.node.model.until(has_more)).await;
        assert!(came.is_err(), "a faulty device is on offer again");
    }

    fn card(&self, index: usize) -> CardStatus {
        (self.node.model).with(|state| state.gpu_node.reported_cards()[index].clone())
    }

    fn want(&self, layouts: &[&str]) {
        let wanted = layouts
            .iter()
            .enumerate()
            .map(|(index, layout)| WantedCard {
                uuid: self.card(index).uuid,
                slices: slices(layout),
                ..WantedCard::default()
            });
        let wanted = wanted.collect();
        (self.node.model).change(|state| Arc::make_mut(&mut state.gpu_node).spec.cards = wanted);
    }
}

#[test]
fn a_card_that_is_lost_with_no_xid_stays_off_offer_until_it_is_back() {
    on_driver("580.65.06", "a100-80gb,a100-80gb", async {
        let mut node = DriverNode::start("keep").await;
        node.until_whole_cards(2).await;
        control("lose 0");
        node.until_whole_cards(1).await;
        node.assert_no_more_than(1).await;
        node.restart_agent().await;
        node.until_whole_cards(1).await;
        assert_eq!(node.card(0).unhealthy_cause, Some(CardProblem::Lost));
        control("lose 1");
        node.restart_agent().await;
        node.until("a report that no card can be read", |state| {
            let status = state.gpu_node.status.as_ref();
            status.is_some_and(|status| status.problem == Some(NodeProblem::NoCard))
        })
        .await;
        control("reset");
        node.until_whole_cards(2).await;
    });
}

async fn bad_memory_stays_off_offer_until_a_reset() {
    let mut node = DriverNode::start("keep").await;
    node.want(&[TWO]);
    node.until_slices(2).await;
    control("event 0 --start 1");
    // A lesser fault after it must not let the slice come back sooner.
    control("event 0 --start 1 --xid 119");
    node.until_slices(1).await;
    node.assert_no_more_than(1).await;
    node.restart_agent().await;
    node.until_slices(1).await;
    node.assert_no_more_than(1).await;
    assert_eq!(
        node.card(0).devices[1].unhealthy_cause,
        Some(CardProblem::BadMemory)
    );
    node.node.stop_agent().await;
    control("reset");
    node.start_agent();
    node.until_slices(2).await;
}

#[test]
fn bad_memory_stays_off_offer_while_the_driver_asks_for_a_reset() {
    on_driver(
        "580.65.06",
        "a100-80gb:mig",
        bad_memory_stays_off_offer_until_a_reset(),
    );
}

#[test]
fn bad_memory_stays_off_offer_while_the_driver_will_not_say() {
    on_driver(
        "550.90.07",
        "a100-80gb:mig",
        bad_memory_stays_off_offer_until_a_reset(),
    );
}

#[test]
fn a_card_that_hangs_stops_neither_the_others_nor_the_exit() {
    on_driver("580.65.06", "a100-80gb:mig,a100-80gb:mig", async {
        let mut node = DriverNode::start("keep").await;
        node.want(&[TWO, "1g.10gb@0"]);
        node.until_slices(3).await;
        control("hang 0");
        let _job = Job::start(node.card(1).devices[0].uuid.as_ref().unwrap(), "0.75");
        let is_seen = |state: &ModelState| state.gpu_node.reported_cards()[1].devices[0].busy;
        node.until("a process on the other card", is_seen).await;
        node.want(&["1g.10gb@0", "1g.10gb@0 3g.40gb@4"]);
        let is_carved = |state: &ModelState| state.count("3g.40gb") == 1;
        node.until("a new slice on the other card", is_carved).await;
        let cause = |state: &ModelState| state.gpu_node.reported_cards()[0].unhealthy_cause;
        node.until("the fault", |state| cause(state) == Some(CardProblem::Hung))
            .await;
        node.until_slices(1).await;
        node.node.stop_agent().await;
        node.until_slices(0).await;
    });
}

#[test]
fn a_card_that_hangs_while_it_is_carved_comes_back_when_the_call_returns() {
    on_driver("580.65.06", "a100-80gb:mig,a100-80gb:mig", async {
        let node = DriverNode::start("keep").await;
        control("hang 0 --only nvmlGpuInstanceCreateComputeInstance");
        node.want(&[TWO, "1g.10gb@0"]);
        node.until_slices(1).await;
        control("unhang 0");
        node.until_slices(3).await;
    });
}

#[test]
fn auto_turns_mig_on_with_driver_535_or_says_why_not() {
    on_driver("535.183.01", "h100-80gb,gh200", async {
        let node = DriverNode::start("auto").await;
        node.want(&[TWO]);
        node.until_slices(2).await;
        let unknown = node.card(1);
        assert_eq!(
            (unknown.switchable, unknown.problem_cause),
            (false, Some(CardProblem::NoProfiles))
        );
    });
}
