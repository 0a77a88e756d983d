//! Why pods wait, and what is logged of a plan.

use super::*;
use crate::controller::testing::CapturedLog;

#[test]
fn a_slice_is_planned_then_created_then_ready_and_at_last_given_up() {
    let mut cluster = TestCluster::of([vec![card("7g.80gb@0")]]);
    cluster.add("pod", one("3g.40gb"), json!({}));
    assert_eq!(cluster.reasons(0), ["gets a new device from gpu0 on 0"]);
    cluster.pass(0);
    assert_eq!(cluster.reasons(1), ["waits for its slice of gpu0 on 0"]);
    cluster.report(0, 0, "3g.40gb@4");
    assert_eq!(cluster.reasons(30), ["has its devices on 0"]);
    assert_eq!(cluster.reasons(31), ["had room on 0, and was not bound"]);
}

#[test]
fn a_slice_that_exists_goes_to_the_first_in_line() {
    let mut cluster = TestCluster::of([vec![card("3g.40gb@4")]]);
    for uid in ["c", "b", "a"] {
        cluster.add(uid, one("3g.40gb"), json!({}));
    }
    let by_uid = [
        "finds no room",
        "gets a new device from gpu0 on 0",
        "has its devices on 0",
    ];
    assert_eq!(cluster.reasons(0), by_uid);
}

#[test]
fn a_card_whose_agent_does_nothing_is_named() {
    let mut cluster = TestCluster::of([vec![card("7g.80gb@0")]]);
    cluster.add("pod", one("3g.40gb"), json!({}));
    cluster.pass(0);
    cluster.pass(1);
    assert_eq!(
        cluster.reasons(31),
        ["needs gpu0 on 0, which takes no new slice"]
    );
}

#[test]
fn a_switch_of_mode_is_awaited_and_then_under_way() {
    let mut cluster = TestCluster::of([vec![auto("7g.80gb@0")]]);
    cluster.add("whole", json!({"nvidia.com/gpu": "1"}), json!({}));
    assert_eq!(cluster.reasons(0), ["waits for a switch of mode on 0"]);
    cluster.pass(10);
    assert_eq!(
        cluster.reasons(11),
        ["waits for MIG to go off for gpu0 on 0"]
    );
    cluster.report(0, 0, "");
    assert_eq!(cluster.reasons(12), ["has its devices on 0"]);
}

#[test]
fn pods_that_get_nothing_are_told_apart() {
    let mut cluster = TestCluster::of([vec![card("1g.10gb@6!")]]);
    let hungry = json!({"nvidia.com/mig-1g.10gb": "1", "cpu": "100"});
    cluster.add("a", hungry, json!({}));
    cluster.add("b", one("7g.80gb"), json!({}));
    cluster.add("c", one("1g.5gb"), json!({}));
    let expected = [
        "lacks CPU or memory on 0",
        "needs gpu0 on 0, which had XID 48",
        "finds no node",
    ];
    assert_eq!(cluster.reasons(0), expected);
}

#[test]
fn a_change_is_logged_with_its_pods_and_comes_once() {
    let mut cluster = TestCluster::of([vec![card("1g.10gb@6*")]]);
    cluster.add("large", one("7g.80gb"), json!({}));
    Arc::make_mut(&mut cluster.pods[1]).metadata.namespace = Some("lab".into());
    assert!(cluster.changes(0).is_empty());

    let log = CapturedLog::start();
    cluster.changes(60)[0].log();
    let line = r#"planned node="0" slices="gpu0: 1g.10gb@6 (draining)" reasons="lab/large waits for the drain of gpu0 on 0""#;
    assert!(log.text().contains(line), "{}", log.text());
    cluster.pass(60);
    assert!(cluster.changes(61).is_empty());
}
