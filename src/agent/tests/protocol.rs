//! Each step of offering and withdrawing, with the race that it is there for.

use std::time::Duration;

use tokio::time::Instant;

use super::model::{
    ModelState, PodStage, RECOVER_AFTER, SMALL, TestNode, Violation, pass_ms, slices,
};
use crate::cluster::pods::Counts;
use crate::device::Resource;

const FIRST: &str = "1g.10gb@0";
const SECOND: &str = "1g.10gb@1";
const BOTH: &str = "1g.10gb@0 1g.10gb@1";

/// A pod holds the first slice, and the count has just been lowered to withdraw the second. Returns
/// the counts that the kubelet would post now.
async fn withdrawing() -> (TestNode, Counts) {
    let node = TestNode::serving(0, BOTH).await;
    node.submit(SMALL);
    node.until("a pod", |state| state.has_pod_on(FIRST)).await;
    node.want(FIRST, "");
    node.until("a lower count", |state| state.count(SMALL) == 1)
        .await;
    assert!(node.is(|state| state.lists_healthy(SECOND)));
    let stale = node.model.with(|state| state.kubelet_counts());
    (node, stale)
}

async fn until_unlisted(node: &TestNode) {
    node.until("unlisting", |state| !state.lists(SECOND)).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_slice_is_counted_only_once_a_slow_kubelet_lists_it() {
    for delay in [1500, 5000] {
        let node = TestNode::serving(0, FIRST).await;
        node.model.with(|state| state.delays.list = delay..=delay);
        node.submit(SMALL);
        node.submit(SMALL);
        node.want(BOTH, "");
        node.until("its pod", |state| state.has_pod_on(SECOND))
            .await;
        node.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn a_free_slice_is_uncounted_then_unlisted_then_destroyed() {
    let (node, _) = withdrawing().await;
    node.submit(SMALL);
    until_unlisted(&node).await;
    assert!(node.is(|state| state.has(BOTH)));
    node.until("the layout", |state| state.has(FIRST)).await;
    pass_ms(5000).await;
    assert!(node.is(ModelState::offers_all));
    assert!(node.is(|state| state.names_at(&PodStage::Pending).len() == 1));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_binding_that_was_under_way_keeps_its_slice() {
    let node = TestNode::serving(0, BOTH).await;
    node.submit(SMALL);
    node.until("a pod", |state| state.has_pod_on(FIRST)).await;
    node.model.with(|state| {
        state.delays.bind = 650..=650;
        state.delays.admit = 3000..=3000;
    });
    node.want(FIRST, "");
    node.submit(SMALL);
    node.until("a lower count", |state| state.count(SMALL) == 1)
        .await;
    node.until("its pod", |state| state.has_pod_on(SECOND))
        .await;
    pass_ms(5000).await;
    assert!(node.is(|state| state.has(BOTH) && state.offers_all()));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_comes_during_a_withdrawal_is_steered_to_another_slice() {
    let node = TestNode::serving(0, BOTH).await;
    node.want(SECOND, "");
    node.until("a lower count", |state| state.count(SMALL) == 1)
        .await;
    node.model.with(|state| state.delays.bind = 50..=50);
    node.submit(SMALL);
    node.until("the layout", |state| state.has(SECOND)).await;
    assert!(node.is(|state| state.has_pod_on(SECOND)));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_slice_that_a_pod_is_given_just_as_it_is_unlisted_is_kept() {
    let node = TestNode::serving(0, BOTH).await;
    let first = node.submit(SMALL);
    node.until("a pod", |state| state.has_pod_on(FIRST)).await;
    node.model.with(|state| state.delays.list = 600..=600);
    node.want(FIRST, "");
    node.until("a lower count", |state| state.count(SMALL) == 1)
        .await;
    // The first slice was handed out a moment ago, so the doomed one is preferred to it.
    pass_ms(800).await;
    node.model.with(|state| state.delays.bind = 50..=50);
    node.end_pod(&first);
    node.submit(SMALL);
    node.until("its pod", |state| state.has_pod_on(SECOND))
        .await;
    // So that the slice is back before its count is.
    node.model.with(|state| state.delays.list = 1..=1);
    pass_ms(10_000).await;
    assert!(node.is(|state| state.has(BOTH) && state.offers_all()));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_count_restored_before_unlisting_leaves_the_list_untouched() {
    let (node, stale) = withdrawing().await;
    let lists_sent = node.model.with(|state| state.lists_sent);
    pass_ms(300).await;
    node.model.change(|state| state.post_status(stale));
    node.until("another try", |state| state.count(SMALL) == 1)
        .await;
    assert!(node.is(|state| state.lists_sent == lists_sent));
    node.until("the layout", |state| state.has(FIRST)).await;
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_count_restored_just_after_unlisting_has_the_slice_listed_again_before_its_pod_comes() {
    let (node, stale) = withdrawing().await;
    node.model.with(|state| state.delays.bind = 50..=50);
    node.submit(SMALL);
    until_unlisted(&node).await;
    pass_ms(100).await;
    node.model.change(|state| state.post_status(stale));
    node.until("its pod", |state| state.has_pod_on(SECOND))
        .await;
    pass_ms(5000).await;
    assert!(node.is(|state| state.has(BOTH)));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_count_restored_during_the_last_checks_saves_the_slice() {
    let (node, stale) = withdrawing().await;
    until_unlisted(&node).await;
    node.model.with(|state| state.delays.call = 50..=50);
    // The watch is over after 700 ms, and three calls of 100 ms follow.
    pass_ms(850).await;
    node.model.change(|state| state.post_status(stale));
    pass_ms(300).await;
    assert!(node.is(|state| state.has(BOTH) && state.lists_healthy(SECOND)));
    node.until("the layout", |state| state.has(FIRST)).await;
    node.assert_safe();
}

/// This is a limit of the protocol, and shows that the model's checks can fail.
#[tokio::test(start_paused = true)]
async fn a_count_restored_after_the_slice_is_gone_can_cost_a_pod_and_is_put_right() {
    let (node, stale) = withdrawing().await;
    let waiting = node.submit(SMALL);
    node.until("the layout", |state| state.has(FIRST)).await;
    node.model.change(|state| state.post_status(stale));
    pass_ms(1000).await;
    assert!(node.violations().contains(&Violation::PodRefused(waiting)));
    assert!(node.is(ModelState::offers_all));
}

#[tokio::test(start_paused = true)]
async fn a_slice_stays_while_a_stalled_kubelet_still_lists_it() {
    let (node, _) = withdrawing().await;
    node.model.with(|state| state.delays.list = 60_000..=60_000);
    pass_ms(30_000).await;
    assert!(node.is(|state| state.has(BOTH)));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_backs_out_when_its_calls_fail() {
    let (node, _) = withdrawing().await;
    until_unlisted(&node).await;
    node.model.with(|state| state.failure_rate = 1.0);
    pass_ms(10_000).await;
    assert!(node.is(|state| state.has(BOTH) && state.lists_healthy(SECOND)));
    node.model.with(|state| state.failure_rate = 0.0);
    node.until("the layout", |state| state.has(FIRST)).await;
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn no_slice_is_taken_off_offer_while_the_scheduler_goes_by_old_counts() {
    // The agent may learn of the outage only once it has lowered the count.
    for (layout, draining, known_after) in [(FIRST, "", 0), (BOTH, SECOND, 0), (FIRST, "", 400)] {
        let node = TestNode::serving(0, BOTH).await;
        let stale = node.model.with(|state| state.counts.clone());
        node.want(layout, draining);
        pass_ms(known_after).await;
        node.model.change(|state| state.stale_counts = Some(stale));
        pass_ms(30_000).await;
        node.submit(SMALL);
        let second = node.submit(SMALL);
        pass_ms(5000).await;
        node.assert_safe();
        assert!(node.is(|state| state.has_pod_on(SECOND)));

        node.end_pod(&second);
        node.model.change(|state| state.stale_counts = None);
        node.until("the change", |state| !state.lists_healthy(SECOND))
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_faulty_slice_does_not_wait_for_the_scheduler() {
    let node = TestNode::serving(0, BOTH).await;
    node.model
        .change(|state| state.stale_counts = Some(state.counts.clone()));
    node.fault(&slices(SECOND)[0]);
    pass_ms(5000).await;
    assert!(node.is(|state| state.lists_healthy(FIRST) && !state.lists_healthy(SECOND)));
}

#[tokio::test(start_paused = true)]
async fn an_init_containers_slice_is_not_destroyed() {
    let node = TestNode::serving(0, BOTH).await;
    let name = node.submit(SMALL);
    node.model
        .with(|state| state.pod(&name).unwrap().is_init_only = true);
    node.until("a pod", |state| state.has_pod_on(FIRST)).await;
    node.want(SECOND, "");
    pass_ms(60_000).await;
    assert!(node.is(|state| state.has(BOTH)));
    node.end_pod(&name);
    node.until("the layout", |state| state.has(SECOND)).await;
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_draining_slice_is_left_to_its_pod_and_takes_no_other() {
    let node = TestNode::serving(0, BOTH).await;
    let first = node.submit(SMALL);
    node.until("a pod", |state| state.has_pod_on(FIRST)).await;
    node.want(BOTH, FIRST);
    node.until("withholding", |state| !state.lists_healthy(FIRST))
        .await;
    // With a count of one, the scheduler would preempt that pod, though a slice is free.
    assert!(node.is(|state| state.lists(FIRST) && state.count(SMALL) == 0));
    node.submit(SMALL);
    node.submit(SMALL);
    node.end_pod(&first);
    pass_ms(10_000).await;
    assert!(node.is(|state| state.has_pod_on(SECOND) && !state.has_pod_on(FIRST)));
    node.want(SECOND, "");
    node.until("the layout", |state| state.has(SECOND)).await;
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_faulty_slice_is_withheld_after_a_bound_pod_is_admitted_and_comes_back() {
    let node = TestNode::serving(0, FIRST).await;
    pass_ms(20_000).await;
    node.model.with(|state| state.delays.admit = 3000..=3000);
    node.submit(SMALL);
    node.fault(&slices(FIRST)[0]);
    let faulted = Instant::now();
    node.until("withholding", |state| !state.lists_healthy(FIRST))
        .await;
    assert!(node.is(|state| state.has_pod_on(FIRST) && state.count(SMALL) == 0));
    node.until("recovery", ModelState::offers_all).await;
    assert!(faulted.elapsed() >= RECOVER_AFTER);
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_slice_that_the_driver_will_not_destroy_is_offered_again_and_retried_after_20_seconds() {
    let node = TestNode::serving(0, BOTH).await;
    node.model.with(|state| state.in_use.extend(slices(SECOND)));
    node.want(FIRST, "");
    node.until("a refusal", |state| state.destroy_calls.len() == 1)
        .await;
    pass_ms(1000).await;
    assert!(node.is(|state| state.has(BOTH) && state.offers_all()));
    let card = node
        .model
        .with(|state| state.gpu_node.reported_cards()[0].clone());
    assert_eq!(card.problem.as_deref(), Some("it is in use"));
    assert!(card.devices[1].busy, "so that the planner looks elsewhere");

    node.model.with(|state| state.in_use.clear());
    node.until("the layout", |state| state.has(FIRST)).await;
    let backoff = node
        .model
        .with(|state| state.destroy_calls[1] - state.destroy_calls[0]);
    assert!(
        (Duration::from_secs(20)..Duration::from_secs(25)).contains(&backoff),
        "{backoff:?}"
    );
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_card_that_has_refused_a_change_gets_no_other_for_20_seconds() {
    let node = TestNode::serving(0, BOTH).await;
    node.model.with(|state| state.in_use.extend(slices(SECOND)));
    node.want(FIRST, "");
    node.until("a refusal", |state| state.destroy_calls.len() == 1)
        .await;
    let refused = Instant::now();
    node.want(&format!("{BOTH} 1g.10gb@2"), "");
    node.until("the new slice", |state| state.slices.len() == 3)
        .await;
    assert!(refused.elapsed() >= Duration::from_secs(20));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_slice_that_another_tool_destroyed_is_uncounted_before_it_is_unlisted() {
    let node = TestNode::serving(0, BOTH).await;
    node.model
        .change(|state| state.slices = slices(FIRST).into_iter().collect());
    until_unlisted(&node).await;
    assert!(node.is(ModelState::offers_all));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn another_plugins_count_and_cards_are_left_alone() {
    let node = TestNode::serving(0, BOTH).await;
    node.model
        .with(|state| state.other_plugin_serves = Some(Resource::Slice(SMALL.into())));
    node.want(FIRST, "");
    pass_ms(60_000).await;
    assert!(node.is(|state| state.has(BOTH) && state.count(SMALL) == 2));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_card_is_handed_back_once_its_pod_has_ended() {
    let node = TestNode::serving(0, SECOND).await;
    node.want(BOTH, "");
    node.until("the offer", |state| state.count(SMALL) == 2)
        .await;
    let name = node.submit(SMALL);
    node.model.change(|state| state.label = "restore");
    pass_ms(30_000).await;
    assert!(node.is(|state| state.has_pod_on(FIRST) && state.has(BOTH) && state.counts.is_empty()));
    node.end_pod(&name);
    node.until("the layout", |state| state.has(SECOND)).await;
    node.assert_safe();
}
