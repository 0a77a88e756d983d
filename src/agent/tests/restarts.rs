//! The agent stops, or the kubelet does.

use std::time::Duration;

use tokio::time::Instant;

use super::model::{ModelState, PodStage, SMALL, TestNode, pass_ms};

const FIRST: &str = "1g.10gb@0";
const SECOND: &str = "1g.10gb@1";
const BOTH: &str = "1g.10gb@0 1g.10gb@1";

/// Its agent registered long ago, and a pod holds the first slice.
async fn with_a_pod() -> TestNode {
    let node = TestNode::serving(0, BOTH).await;
    node.submit(SMALL);
    pass_ms(20_000).await;
    assert!(node.is(|state| state.has_pod_on(FIRST)));
    node
}

#[tokio::test(start_paused = true)]
async fn a_stopping_agent_zeroes_the_counts_and_lets_bound_pods_in() {
    let mut node = TestNode::serving(0, BOTH).await;
    node.model.with(|state| state.delays.admit = 5000..=5000);
    let names: Vec<_> = (0..4).map(|_| node.submit(SMALL)).collect();
    node.stop_agent().await;
    assert!(node.is(|state| state.has_pod_on(FIRST) && state.has_pod_on(SECOND)));
    assert!(node.is(|state| state.counts.is_empty() && state.registrations.is_empty()));

    node.end_pod(&names[0]);
    node.end_pod(&names[1]);
    pass_ms(10_000).await;
    assert!(node.is(|state| state.names_at(&PodStage::Pending) == names[2..]));
    node.start_agent();
    node.until("the rest", |state| {
        state.has_pod_on(FIRST) && state.has_pod_on(SECOND)
    })
    .await;
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_stopping_agent_starts_over_when_the_kubelet_restores_the_count() {
    let mut node = with_a_pod().await;
    let stale = node.model.with(|state| state.kubelet_counts());
    node.ask_agent_to_stop();
    node.until("unlisting", |state| !state.lists(FIRST)).await;
    node.submit(SMALL);
    node.model.change(|state| state.post_status(stale));
    node.agent_ends().await.unwrap();
    assert!(node.is(|state| state.counts.is_empty() && state.has_pod_on(SECOND)));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_cannot_zero_the_counts_leaves_after_40_seconds() {
    let mut node = with_a_pod().await;
    node.model.with(|state| state.failure_rate = 1.0);
    let asked = Instant::now();
    node.stop_agent().await;
    assert_eq!(asked.elapsed().as_secs(), 40);
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_that_panics_leaves_in_good_order_and_fails() {
    let mut node = TestNode::serving(0, BOTH).await;
    node.model.with(|state| {
        state.driver_panics = true;
        state.delays.admit = 5000..=5000;
    });
    node.submit(SMALL);
    let error = node.agent_ends().await.unwrap_err();
    assert_eq!(
        format!("{error:#}"),
        "the reconciler failed: panicked: a bug"
    );
    assert!(node.is(|state| state.counts.is_empty() && state.has_pod_on(FIRST)));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn nothing_is_counted_while_the_kubelet_is_away() {
    let node = with_a_pod().await;
    node.stop_kubelet();
    pass_ms(200).await;
    assert!(node.is(|state| state.counts.is_empty()));
    let name = node.submit(SMALL);
    pass_ms(10_000).await;
    assert!(node.is(|state| state.names_at(&PodStage::Pending) == [name]));
    node.start_kubelet(1000).await;
    node.until("the pod", |state| state.has_pod_on(SECOND))
        .await;
    assert!(node.is(ModelState::offers_all));
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_restarted_kubelet_is_shown_a_pods_withheld_slice_as_healthy_for_15_seconds() {
    let node = with_a_pod().await;
    node.want(BOTH, BOTH);
    node.until("withholding", |state| state.healthy().count() == 0)
        .await;
    pass_ms(5000).await;
    node.stop_kubelet();
    pass_ms(1000).await;
    let started = Instant::now();
    node.start_kubelet(5000).await;
    assert!(node.is(|state| state.has_pod_on(FIRST) && !state.lists_healthy(SECOND)));
    node.until("withholding", |state| !state.lists_healthy(FIRST))
        .await;
    let healthy_for = started.elapsed();
    assert!(
        (Duration::from_secs(15)..Duration::from_secs(19)).contains(&healthy_for),
        "{healthy_for:?}"
    );
    node.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_pods_slice_is_not_destroyed_while_a_restarted_kubelet_lists_no_pods() {
    let node = with_a_pod().await;
    node.stop_kubelet();
    node.want(SECOND, "");
    pass_ms(1000).await;
    node.start_kubelet(5000).await;
    pass_ms(20_000).await;
    node.assert_safe();
    assert!(node.is(|state| state.has(BOTH) && state.has_pod_on(FIRST)));
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_backs_out_when_the_kubelet_stops_in_the_middle() {
    let node = with_a_pod().await;
    node.want(FIRST, "");
    node.until("unlisting", |state| !state.lists(SECOND)).await;
    node.stop_kubelet();
    pass_ms(10_000).await;
    assert!(node.is(|state| state.has(BOTH) && state.counts.is_empty()));
    node.start_kubelet(1000).await;
    node.until("the layout", |state| state.has(FIRST)).await;
    node.assert_safe();
}
