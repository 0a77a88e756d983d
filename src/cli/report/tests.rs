use serde_json::{Value, from_value, json};

use super::*;
use crate::admission::assumed;
use crate::device::{Model, catalog};
use crate::units::Mib;

/// A successful hour on an A100 80GB that peaks at 6 GiB, but for `change`.
fn run(profile: &str, change: Value) -> Value {
    let model = catalog::model("a100-80gb").unwrap();
    let (label, memory, sm_count) = match model.profile(profile) {
        Some(profile) => (
            format!("gpu0/{}@0", profile.name),
            profile.memory,
            Some(profile.sm_count),
        ),
        None => ("gpu0".into(), model.memory, None),
    };
    let mut run = json!({
        "node": "a", "slice": label, "capacity": memory, "smCount": sm_count,
        "outcome": "Succeeded", "peak": "6Gi", "seconds": 3600, "ended": "2030-01-01T00:00:00Z",
    });
    json_patch::merge(&mut run, &change);
    run
}

fn plain(profile: &str) -> Value {
    run(profile, json!({}))
}

fn workload(namespace: &str, name: &str, spec: Value, history: &[Value]) -> GpuWorkload {
    let status = json!({"totalRuns": history.len(), "history": history});
    from_value(
        json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec, "status": status}),
    )
    .unwrap()
}

fn report_of(history: &[Value]) -> Report {
    Report::new(None, &[workload("lab", "fit", json!({}), history)], None)
}

#[track_caller]
fn assert_figures(history: &[Value], expected: Value) {
    let found = json!(report_of(history).namespaces[0].workloads[0]);
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&found[field], value, "{field} in {found}");
    }
}

#[test]
fn measured_times_give_the_saving_and_the_measuring_run_is_not_still_to_save() {
    // Twice as slow on a seventh of the card: 2/7 of a card-hour in place of one.
    assert_figures(
        &[plain("7g.80gb"), run("1g.10gb", json!({"seconds": 7200}))],
        json!({
            "card_hours": 1.285714, "saved_hours": 0.714286, "saved_hours_unslowed": 0.714286, "to_save_hours": 0.0,
            "slowdown": "measured", "fits": "1g.10gb", "held_mib": (80896 + 2 * 9728 + 1) / 3, "used_mib": 6144,
        }),
    );
}

#[test]
fn with_no_times_to_compare_a_slice_saves_nothing_or_loses() {
    assert_figures(
        &[plain("1g.10gb")],
        json!({"saved_hours": 0.0, "saved_hours_unslowed": 0.857143, "slowdown": "assumed"}),
    );
    // Half of the card's memory, and 3/7 of its SMs. The full card's time is of another size.
    assert_figures(
        &[
            run("whole", json!({"size": 9, "peak": "70Gi"})),
            run("3g.40gb", json!({"size": 2, "peak": "30Gi"})),
        ],
        json!({"saved_hours": -0.071429, "saved_hours_unslowed": 0.5, "to_save_hours": 0.0, "slowdown": "assumed"}),
    );
}

#[test]
fn a_run_that_is_out_of_memory_on_a_slice_is_a_loss() {
    assert_figures(
        &[
            run("1g.10gb", json!({"outcome": "OutOfMemory"})),
            run("whole", json!({"peak": "70Gi"})),
        ],
        json!({"saved_hours": -0.142857, "saved_hours_unslowed": -0.142857, "oom_runs": 1, "used_mib": 71680}),
    );
}

#[test]
fn cards_with_mig_off_have_hours_still_to_save_within_the_owners_limits() {
    let history = [plain("whole"), plain("whole")];
    assert_figures(
        &history,
        json!({"fits": "1g.10gb", "saved_hours": 0.0, "to_save_hours": 0.0, "to_save_hours_unslowed": 1.714286}),
    );
    let limited = Report::new(
        None,
        &[workload(
            "lab",
            "fit",
            json!({"minMemory": "30Gi"}),
            &history,
        )],
        None,
    );
    assert_eq!(json!(limited.total)["to_save_hours_unslowed"], 1.0);
}

#[test]
fn a_reservation_is_no_need() {
    let reserved = || run("whole", json!({"reserved": true, "peak": "60Gi"}));
    assert_figures(
        &[reserved()],
        json!({"held_mib": 81920, "used_mib": null, "fits": null, "unsized_hours": 1.0, "reserved_runs": 1}),
    );
    let table = text::report(&report_of(&[reserved()]));
    assert!(
        table.contains("80.0 GiB  reserved") && table.contains("unknown"),
        "{table}"
    );
    assert_figures(
        &[reserved(), plain("whole")],
        json!({"used_mib": 6144, "to_save_hours_unslowed": 1.714286}),
    );
}

#[test]
fn several_cards_a_card_with_no_mig_and_a_running_server_have_nothing_to_save() {
    let nothing = |mut fields: Value| {
        json_patch::merge(
            &mut fields,
            &json!({"to_save_hours_unslowed": 0.0, "unsized_hours": 0.0, "used_mib": 6144}),
        );
        fields
    };
    assert_figures(
        &[run("whole", json!({"slice": "gpu0 gpu1"}))],
        nothing(json!({"card_hours": 2.0, "fits": null})),
    );
    assert_figures(
        &[run("whole", json!({"capacity": "11Gi"}))],
        nothing(json!({"card_hours": 1.0})),
    );
    assert_figures(
        &[run("whole", json!({"outcome": "Steady", "seconds": null}))],
        nothing(json!({"card_hours": 0.0, "untimed_runs": 1, "fits": "1g.10gb"})),
    );
}

#[test]
fn a_card_that_only_the_cluster_knows_is_counted_with_it_and_left_out_without() {
    let mut model = catalog::model("a100-80gb").unwrap();
    for profile in &mut model.profiles {
        profile.sm_count *= 3;
    }
    let workloads = [workload(
        "lab",
        "fit",
        json!({}),
        &[run("1g.10gb", json!({"smCount": 42}))],
    )];
    assert_eq!(
        Report::new(
            None,
            &workloads,
            Some(&[assumed::node("a", &model, 1, true).1])
        )
        .total
        .runs,
        1
    );
    let scope = text::scope(&Report::new(None, &workloads, None));
    assert!(
        scope.starts_with("Over 0 runs in all namespaces. Not counted: 1 more"),
        "{scope}"
    );
}

#[test]
fn a_card_with_mig_off_takes_the_profiles_of_its_kind_and_of_no_other() {
    for (name, memory, fits) in [
        ("NVIDIA A100 80GB PCIe", 81920, json!("1g.10gb")),
        ("NVIDIA RTX A5000", 24564, json!(null)),
    ] {
        let model = Model {
            name: name.into(),
            memory: Mib(memory),
            ..Model::default()
        };
        let workloads = [workload(
            "lab",
            "fit",
            json!({}),
            &[run("whole", json!({"capacity": model.memory}))],
        )];
        let report = Report::new(
            None,
            &workloads,
            Some(&[assumed::node("a", &model, 1, false).1]),
        );
        assert_eq!(json!(report.namespaces[0].workloads[0].fits), fits);
    }
}

#[test]
fn the_table_sums_each_namespace_and_all() {
    let workloads = [
        workload(
            "lab",
            "fit",
            json!({}),
            &[plain("7g.80gb"), run("1g.10gb", json!({"seconds": 7200}))],
        ),
        workload("lab", "new", json!({}), &[]),
        workload("bio", "fold", json!({}), &[plain("whole")]),
    ];
    let expected = "\
Over 3 runs in all namespaces, which ended from 2030-01-01 00:00 to 2030-01-01
00:00 UTC.

WORKLOAD  RUNS  HELD      USED     FITS     CARD-H  SAVED  TO SAVE      SLOWDOWN
bio       1     80.0 GiB  6.0 GiB  -        1.00    0.00   0.00 (0.86)  assumed
  fold    1     80.0 GiB  6.0 GiB  1g.10gb  1.00    0.00   0.00 (0.86)  assumed
lab       2     32.7 GiB  6.0 GiB  -        1.29    0.71   0.00         measured
  fit     2     32.7 GiB  6.0 GiB  1g.10gb  1.29    0.71   0.00         measured
ALL       3     44.5 GiB  6.0 GiB  -        2.29    0.71   0.00 (0.86)  mixed
";
    let table = text::report(&Report::new(None, &workloads, Some(&[])));
    assert!(table.starts_with(expected), "{table}");
}

#[test]
fn the_curve_is_against_size_where_runs_have_one_and_marks_what_ran_out() {
    let page = |history: &[Value]| page::report(&report_of(history)).into_string();
    let sized = page(&[
        run(
            "1g.10gb",
            json!({"size": 512, "outcome": "OutOfMemory", "pod": "p"}),
        ),
        run("whole", json!({"size": 256})),
    ]);
    for part in [
        "Memory against migfit.io/size",
        ">256<",
        ">512<",
        ">1g.10gb<",
        "<title>p: out of memory, 9.5 GiB",
    ] {
        assert!(sized.contains(part), "{part} is not in {sized}");
    }
    assert!(page(&[plain("whole")]).contains("Memory against run, oldest first"));
    let odd = page(&[
        run("whole", json!({"size": 1e308, "capacity": "0Mi"})),
        run("whole", json!({"size": 1e-300})),
    ]);
    assert!(!odd.contains("NaN") && !odd.contains("inf,"), "{odd}");
}

#[test]
fn hostile_text_stays_text_in_each_format() {
    let hostile =
        "=cmd|' /C calc'!A0;@SUM(1),\"\r\n\u{1b}[2J</title></svg><script>alert(1)</script>";
    let history = [run(
        "1g.10gb",
        json!({"pod": hostile, "decision": format!("\t{hostile}"), "outcome": "OutOfMemory"}),
    )];
    let report = Report::new(
        None,
        &[workload(hostile, hostile, json!({}), &history)],
        None,
    );

    let (table, page, csv) = (
        text::report(&report),
        page::report(&report).into_string(),
        csv::report(&report).unwrap(),
    );
    for text in [&table, &page, &csv] {
        assert!(
            text.chars().all(|c| c == '\n' || !c.is_control()),
            "{text:?}"
        );
    }
    assert!(
        page.contains("&lt;script&gt;alert(1)") && !page.contains("<script"),
        "{page}"
    );
    assert_eq!(
        json!(report)["namespaces"][0]["workloads"][0]["workload"],
        hostile
    );

    let rows: Vec<BTreeMap<String, String>> = ::csv::Reader::from_reader(csv.as_bytes())
        .deserialize()
        .map(Result::unwrap)
        .collect();
    assert_eq!(
        (rows.len(), rows[0]["saved_hours"].as_str()),
        (1, "-0.142857")
    );
    for field in ["namespace", "workload", "decision"] {
        assert!(
            rows[0][field].starts_with('\'') && rows[0][field].contains(";'@SUM(1),\""),
            "{rows:?}"
        );
    }
}

#[test]
fn the_manual_names_every_field() {
    let header = csv::report(&report_of(&[])).unwrap();
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md")).unwrap();
    assert!(header.starts_with("namespace,workload,"), "{header}");
    for field in header.trim().split(',') {
        assert!(manual.contains(&format!("`{field}`")), "{field}");
    }
}
