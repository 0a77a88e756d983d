//! `migfit simulate`, run as users run it.

mod support;

use std::process::Command;

use serde_json::{Value, json};

const HEADER: &str = "workload,peak_mib,seconds,start_s,speed_1g,speed_3g\n";
const ONE_CARD: &str = "--gpu a100-80gb --nodes 1";

/// Standard output on success, or else standard error.
fn simulate(rows: &str, args: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("trace.csv"), format!("{HEADER}{rows}")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_migfit"));
    let output = command
        .args(["simulate", "trace.csv"])
        .args(args.split(' '))
        .current_dir(&folder)
        .output()
        .unwrap();
    support::outcome(output)
}

fn report(rows: &str, args: &str) -> Value {
    serde_json::from_str(&simulate(rows, &format!("{args} -o json")).unwrap()).unwrap()
}

/// For whole cards, the best static layout, first fit, migfit and no rules.
fn each(comparison: &Value, figure: &str) -> Vec<f64> {
    comparison["policies"]
        .as_object()
        .unwrap()
        .values()
        .map(|score| score[figure].as_f64().unwrap())
        .collect()
}

#[test]
fn seven_small_runs_share_a_card_and_gain_nothing_if_slowed_in_proportion() {
    let report = report(&"a,5000,100,0\n".repeat(7), ONE_CARD);
    assert_eq!(
        each(&report["no_slowdown"], "completion_s"),
        [700.0, 100.0, 100.0, 100.0, 100.0]
    );
    assert_eq!(
        each(&report["no_slowdown"], "mean_wait_s"),
        [300.0, 0.0, 0.0, 0.0, 0.0]
    );
    assert_eq!(
        each(&report["no_slowdown"], "recarves"),
        [0.0, 0.0, 7.0, 1.0, 0.0]
    );
    assert_eq!(
        report["no_slowdown"]["static_layout"],
        json!({"1g.10gb": 7})
    );
    assert_eq!(each(&report["sm_slowdown"], "completion_s"), [700.0; 5]);
}

#[test]
fn the_planner_leaves_room_that_first_fit_splits() {
    let report = report("a,30000,100,0\nb,15000,100,1\nb,15000,100,2\n", ONE_CARD);
    assert_eq!(
        each(&report["no_slowdown"], "longest_wait_s"),
        [198.0, 0.0, 98.0, 0.0, 0.0]
    );
}

#[test]
fn a_stream_of_small_runs_starves_a_large_one_except_under_the_planner() {
    let small: String = (0..200)
        .map(|index| format!("small,5000,50,{}\n", 10 * index))
        .collect();
    let waits = each(
        &report(&format!("{small}large,70000,10,5\n"), ONE_CARD)["no_slowdown"],
        "longest_wait_s",
    );
    // It waits a minute, and then for the run that began at 60 s.
    assert_eq!(waits[2..], [2035.0, 105.0, 2035.0]);
}

#[test]
fn cards_can_differ_in_the_static_layout_and_arrivals_can_be_ignored() {
    let rows = format!("large,70000,100,0\n{}", "small,5000,100,1000\n".repeat(7));
    let report =
        |args: &str| report(&rows, &format!("{ONE_CARD} --cards 2{args}"))["no_slowdown"].take();
    assert_eq!(report("")["policies"]["migfit"]["completion_s"], 1100.0);
    assert_eq!(
        report(" --at-once")["policies"]["migfit"]["completion_s"],
        100.0
    );
    assert_eq!(
        report(" --at-once")["static_layout"],
        json!({"1g.10gb": 7, "7g.80gb": 1})
    );
}

/// One run that is measured, and then a queue of 30 that are as quick on any slice.
fn flat_queue() -> String {
    format!("a,5000,100,0,1,1\n{}", "a,5000,100,200,1,1\n".repeat(30))
}

fn profiles(report: &Value) -> Vec<&str> {
    let runs = report["measured"]["runs"].as_array().unwrap().iter();
    runs.map(|run| run["tries"][0]["profile"].as_str().unwrap())
        .collect()
}

#[test]
fn a_job_alone_keeps_the_card_and_waiting_pods_are_replaced_as_their_speed_is_learned() {
    let report = report(&flat_queue(), ONE_CARD);
    let profiles = profiles(&report);
    assert_eq!(profiles[..2], ["7g.80gb"; 2]);
    assert!(profiles.contains(&"3g.40gb"), "{profiles:?}");
    assert_eq!(profiles[10..24], ["1g.10gb"; 14]);
    let measured = &report["measured"];
    assert!(measured["replacements"].as_u64().unwrap() >= 14);
    assert!(each(measured, "work_done")[2] > 3.0, "{measured}");
}

#[test]
fn the_policy_and_the_slowdown_limit_are_followed() {
    let second = |more: &str| {
        let report = report(&flat_queue(), &format!("{ONE_CARD} --policy {more}"));
        profiles(&report)[1].to_owned()
    };
    assert_eq!(second("smallest"), "1g.10gb");
    assert_eq!(second("smallest --max-slowdown 1.5"), "3g.40gb");
}

#[test]
fn the_schedule_has_the_traces_order_and_clock_and_every_try() {
    let rows = "a,15000,100,2000,50%\na,5000,100,1000,50%\nhuge,90000,1,1000\n";
    let report = report(rows, &format!("{ONE_CARD} --policy smallest"));
    let attempt = |profile, slot, start: f64, end: f64| json!({"profile": profile, "card": 0, "slot": slot, "start_s": start, "end_s": end});
    let runs = &report["measured"]["runs"];
    assert_eq!(runs[0]["tries"][0], attempt("1g.10gb", 6, 2000.0, 2200.0));
    assert_eq!(runs[0]["tries"][1]["start_s"], 2200.0);
    assert_eq!(
        runs[1]["tries"],
        json!([attempt("7g.80gb", 0, 1000.0, 1100.0)])
    );
    assert_eq!(runs[2]["tries"], json!([]));
    assert_eq!(report["measured"]["oom_runs"], 1);
}

#[test]
fn a_row_of_totals_may_add_up_the_speeds() {
    let rows = "a,1,100,0,0.9\n".repeat(3) + "Total,3,300,0,2.7\n";
    assert_eq!(report(&rows, ONE_CARD)["runs"], 3);
}

#[test]
fn the_table_says_what_was_left_out() {
    let table = simulate("a,5000,100,0\nhuge,90000,100,0\n", ONE_CARD).unwrap();
    assert!(
        table.starts_with("1 run on 1 node of 1 x NVIDIA A100"),
        "{table}"
    );
    assert!(table.contains("too large for the card: 1 run."), "{table}");
}

#[test]
fn bad_input_gets_a_clear_error() {
    for (rows, args, expected) in [
        ("a,1,1,0\n", "--gpu a100-80gb --nodes 0", "--nodes"),
        (
            "a,1,1,0\n",
            "--gpu a100-80gb --nodes 1 --cards 99",
            "--cards",
        ),
        ("a,1,1,0\n", "--gpu t4 --nodes 1", "has no MIG profiles"),
        ("a,1,soon,0\n", ONE_CARD, "line 2"),
        ("a,90000,1,0\n", ONE_CARD, "none of its runs fits"),
        (
            "a,1,1,0,0\n",
            ONE_CARD,
            "line 2: speed_1g \"0\" is not between",
        ),
        ("a,1,1,0,1,40\n", ONE_CARD, "speed_3g \"40\" is not between"),
        ("a,1,1,0,-1\n", ONE_CARD, "is negative"),
        ("a,1,1,0,fast\n", ONE_CARD, "speed_1g \"fast\""),
        (
            "a,1,1,0\n",
            "--gpu a30 --nodes 1 --policy fast",
            "balanced or smallest",
        ),
        (
            "a,1,1,0\n",
            "--gpu a30 --nodes 1 --max-slowdown 0.5",
            "at least 1",
        ),
        (
            "a,1,1,0\n",
            "--gpu a30 --nodes 1 --max-slowdown nan",
            "at least 1",
        ),
        ("a,1,1e30,0\n", ONE_CARD, "over a century"),
    ] {
        let error = simulate(rows, args).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}
