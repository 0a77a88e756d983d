//! `migfit replay`, run as users run it.

mod support;

use std::process::{Command, Output};

use serde_json::{Value, json};

const HEADER: &str = "workload,size,peak_mib,seconds,start_s\n";

fn run(trace: impl AsRef<[u8]>, args: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("trace.csv"), trace).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_migfit"));
    command
        .args(["replay", "trace.csv"])
        .args(args.split(' '))
        .current_dir(&folder)
        .output()
        .unwrap()
}

/// Standard output on success, or else standard error.
fn replay(trace: impl AsRef<[u8]>, args: &str) -> Result<String, String> {
    support::outcome(run(trace, args))
}

fn report(trace: impl AsRef<[u8]>) -> Value {
    serde_json::from_str(&replay(trace, "--gpu a100-80gb -o json").unwrap()).unwrap()
}

fn tried(report: &Value) -> Value {
    report["runs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|run| run["tried"].clone())
        .collect()
}

#[test]
fn every_try_is_paid_for_by_its_share_of_the_card() {
    let report =
        report("workload,peak_mib,seconds\na,6000,10\na,6000,10\na,30000,10\na,30000,10\n");
    assert_eq!(
        tried(&report),
        json!([
            ["7g.80gb"],
            ["1g.10gb"],
            ["1g.10gb", "2g.20gb", "3g.40gb"],
            ["3g.40gb"]
        ])
    );
    let score = |eighths: f64, oom_runs: u32| {
        let oom = f64::from(oom_runs) / 4.0;
        json!({"cost": eighths / 32.0, "waste": (eighths - 17.0) / 32.0, "oom": oom, "oom_runs": oom_runs})
    };
    let expected = json!({
        "whole_card": score(32.0, 0),
        "vpa": score(20.0, 1),
        "largest_seen": score(20.0, 1),
        "migfit": score(20.0, 1),
        "floor": score(17.0, 0),
    });
    assert_eq!(report["policies"], expected);
}

#[test]
fn vpa_takes_the_upper_edge_of_the_90th_percentile() {
    // Only the last run takes time, so the cost is its share of the card.
    let last_cost = |peaks: &[u32], policy: &str| {
        let rows: String = peaks.iter().map(|peak| format!("a,{peak},0\n")).collect();
        report(format!("workload,peak_mib,seconds\n{rows}a,1,1\n"))["policies"][policy]["cost"]
            .clone()
    };
    let one_outlier = [30000, 1000, 1000, 1000, 1000, 1000, 1000, 1000, 1000, 1000];
    assert_eq!(last_cost(&one_outlier, "vpa"), 0.125);
    assert_eq!(last_cost(&one_outlier[..9], "vpa"), 0.5);
    assert_eq!(last_cost(&one_outlier, "largest_seen"), 0.5);
    // A bucket ends at 8384 MiB, and 1.15 times that just fits the smallest slice.
    assert_eq!(last_cost(&[8380], "vpa"), 0.125);
    assert_eq!(last_cost(&[8390], "vpa"), 0.25);
}

#[test]
fn a_run_learns_only_from_its_own_workloads_runs_that_have_ended() {
    let rows = "a,,6000,10,1800000010\na,,6000,10,1800000000\na,,6000,10,1800000009.5\nb,,6000,10,1800000099\n";
    assert_eq!(
        tried(&report(format!("{HEADER}{rows}"))),
        json!([["1g.10gb"], ["7g.80gb"], ["7g.80gb"], ["7g.80gb"]])
    );
}

#[test]
fn sizes_are_fitted() {
    let rows = "a,8,6000,1,\na,16,11000,1,\na,48,31000,1,\na,12,8500,1,\n";
    assert_eq!(
        tried(&report(format!("{HEADER}{rows}"))),
        json!([["7g.80gb"], ["2g.20gb"], ["3g.40gb"], ["1g.10gb"]])
    );
}

#[test]
fn a_floor_outlives_the_bound_on_history() {
    let smaller = "a,1,6000,1\n".repeat(200);
    let rows = format!("a,2,6000,1\na,2,12000,1\n{smaller}a,2,6000,1\n");
    let report = report(format!("workload,size,peak_mib,seconds\n{rows}"));
    assert_eq!(tried(&report)[202], json!(["2g.20gb"]));
}

#[test]
fn one_high_run_does_not_keep_a_workload_large() {
    let rows = format!("a,6000,1\na,12000,1\n{}", "a,6000,1\n".repeat(200));
    let tried = tried(&report(format!("workload,peak_mib,seconds\n{rows}")));
    assert_eq!(tried[11], json!(["2g.20gb"]));
    assert!((12..202).all(|run| tried[run] == json!(["1g.10gb"])));
}

#[test]
fn a_run_that_no_slice_holds_stops_at_the_whole_card() {
    let trace = "workload,peak_mib,seconds\na,30000,1\na,99000,1\n";
    assert_eq!(tried(&report(trace))[1], json!(["3g.40gb", "7g.80gb"]));
    assert_eq!(report(trace)["does_not_fit"], 1);
    assert!(
        replay(trace, "--gpu a100-80gb")
            .unwrap()
            .contains("The whole card is too small for 1 run.")
    );
}

#[test]
fn the_table_has_every_policy_on_any_card_with_mig() {
    let trace = "workload,peak_mib,seconds\na,3000,1\na,3000,1\n";
    let table = replay(trace, "--gpu a30").unwrap();
    let expected = "2 runs of 1 workload on NVIDIA A30\n\n\
        POLICY        COST   WASTE  OOM    OOM RUNS\n\
        whole card    1.000  0.375  0.00%  0\n\
        vpa           0.625  0.000  0.00%  0\n\
        largest seen  0.625  0.000  0.00%  0\n\
        migfit        0.625  0.000  0.00%  0\n\
        floor         0.625  0.000  0.00%  0\n";
    assert!(table.starts_with(expected), "{table}");
    assert!(
        replay(trace, "--gpu t4")
            .unwrap_err()
            .contains("no MIG profiles")
    );
    assert!(
        replay(trace, "--gpu a1000")
            .unwrap_err()
            .contains("a100-80gb")
    );
}

#[test]
fn a_trace_saved_by_a_spreadsheet_reads_the_same() {
    let plain = format!("{HEADER}café,1.5,6000,10.25,0\ncafé,3,12000.5,1.125,20\n");
    let semicolons = plain.replace(',', ";").replace('.', ",");
    let utf16 = format!("\u{feff}{}", plain.replace(',', "\t"));
    let forms: [Vec<u8>; 10] = [
        format!("{plain}Total,4.5,18000.5,11.375,20\n").into(),
        format!("\u{feff}{}", plain.replace('\n', "\r\n")).into(),
        plain.replace('\n', "\r").into(),
        format!("sep=;\nGPU runs, by workload;;;;\n;;;;\n\n{semicolons};;;;\n").into(),
        semicolons.replace("6000", "6.000").replace("12000", "12\u{a0}000").into(),
        plain.replace("6000", "\"6,000\"").replace(",3,", ", 3E+00 ,").into(),
        plain.replace("\ncafé,3", &format!("\n{HEADER}café,3")).into(),
        "Start S,Note,Peak (MiB),WORKLOAD,Seconds,Size\n0,\"a,\nb\",6000,café,10.25,1.5\n20,,12000.5,café,1.125,3".into(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        plain.chars().map(|c| c as u8).collect(),
    ];
    let expected = report(&plain);
    assert_eq!(
        expected["runs"][1],
        json!({"workload": "café", "size": 3.0, "peak_mib": 12001, "tried": ["2g.20gb"]})
    );
    for form in forms {
        assert_eq!(
            report(&form),
            expected,
            "{}",
            String::from_utf8_lossy(&form)
        );
    }
}

fn names_and_notes(trace: &[u8]) -> (Vec<String>, String) {
    let output = run(trace, "--gpu a100-80gb -o json");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let runs = report["runs"].as_array().unwrap().iter();
    let names = runs.map(|run| run["workload"].as_str().unwrap().to_owned());
    (names.collect(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn no_row_is_left_out_in_silence() {
    for (last, count, note) in [
        ("summarize,9000,30", 3, "counts as a run"),
        ("total-segmentator,9000,30", 3, "counts as a run"),
        ("Grand total:,6000,30", 2, "is left out"),
        ("Summary,12000,30", 2, "is left out"),
    ] {
        let trace = format!("workload,peak_mib,seconds\na,6000,10\nb,6000,20\n{last}\n");
        let (names, notes) = names_and_notes(trace.as_bytes());
        assert!(
            names.len() == count && notes.contains(note),
            "{last}: {names:?} {notes}"
        );
    }
}

#[test]
fn no_name_is_garbled_in_silence() {
    let trace = |rows: &[u8]| [b"workload,peak_mib,seconds,note\n", rows].concat();
    for (rows, complaint) in [
        (
            &b"r\xc3\xa9sum\xc3\xa9,1,1\ncaf\xe9,1,1"[..],
            "line 3: workload \"caf\u{fffd}\" is damaged",
        ),
        (b"\x8aw\x8fK,1,1", "is in neither UTF-8 nor Windows-1252"),
    ] {
        let error = replay(trace(rows), "--gpu a100-80gb").unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
    for (rows, name, is_guess) in [
        (&b"r\xc3\xa9sum\xc3\xa9,1,1,\xff"[..], "résumé", false),
        (b"a,1,1,\x8aw\x8fK", "a", false),
        (b"caf\xe9,1,1", "café", true),
    ] {
        let (names, notes) = names_and_notes(&trace(rows));
        assert_eq!(names, [name]);
        assert_eq!(notes.contains("read as Windows-1252"), is_guess, "{notes}");
    }
}

#[test]
fn a_bad_cell_names_its_line() {
    for (row, complaint) in [
        ("a,1,6 GB,1,0", r#"peak_mib "6 GB" is not a number"#),
        ("a,1,NaN,1,0", r#"peak_mib "NaN" is not a number"#),
        ("a,1,1e999,1,0", r#"peak_mib "1e999" is not a number"#),
        (
            "a,1,\"6,000\",1,0",
            r#"peak_mib "6,000" could be 6000 or 6"#,
        ),
        ("a,1,6000,-1,0", r#"seconds "-1" is negative"#),
        ("a,1,6000,1,5,0", "it has more cells than the header"),
        ("a,0,6000,1,0", "size is 0"),
        ("a,1,,1,0", "peak_mib is empty"),
        ("a,1,6000", "seconds is empty"),
        (",1,6000,1,0", "workload is empty"),
        ("a,1,6000,1,", "start_s must be given for every run"),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let trace = format!("Title\n\n{HEADER}a,1,6000,1,0\n\n\n{row}\n").replace('\n', end);
            let error = replay(trace, "--gpu a100-80gb").unwrap_err();
            assert!(
                error.contains(&format!("trace.csv: line 7: {complaint}")),
                "{error}"
            );
        }
    }
}

#[test]
fn a_file_that_is_no_trace_says_what_it_lacks() {
    for (trace, complaint) in [
        ("", "it is empty"),
        ("PK\u{3}\u{4}\0", "it is not text"),
        (
            "a,1,6000,1,0\n",
            "it has no header such as workload,size,peak_mib,seconds,start_s",
        ),
        (
            "workload,peak_gib,seconds\n",
            "line 1: the header has no peak_mib",
        ),
        (
            "workload,peak_mib,seconds,Seconds\n",
            "line 1: the header has seconds twice",
        ),
        (HEADER, "it has no runs"),
        (
            "workload,peak_mib,seconds\na,1,0\n",
            "its runs take 0 seconds",
        ),
    ] {
        let error = replay(trace, "--gpu a100-80gb").unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn names_that_differ_only_in_letter_case_are_pointed_out() {
    let notes = |second: &str| {
        let trace = format!("workload,peak_mib,seconds\nfit,6000,10\n{second},6000,20\n");
        String::from_utf8(run(trace, "--gpu a100-80gb").stderr).unwrap()
    };
    assert!(notes("Fit").contains(r#""fit" and "Fit" count as two workloads"#));
    assert_eq!(notes("fit") + &notes("fold"), "");
}
