//! `migfit fold`, with the commands of its Jobs run by a real shell.

mod support;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const TEMPLATE: &str = include_str!("../examples/alphafold3-template.yaml");

fn input(name: &str, residues: usize) -> Value {
    json!({"name": name, "sequences": [{"proteinChain": {"sequence": "A".repeat(residues)}}]})
}

fn campaign(inputs: &[(&str, Value)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (file, json) in inputs {
        fs::write(folder.path().join(file), json.to_string()).unwrap();
    }
    folder
}

fn migfit(folder: &Path, args: &str) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_migfit"))
        .args(args.split_whitespace())
        .current_dir(folder)
        .output()
        .unwrap();
    support::outcome(output)
}

fn fold(folder: &Path, template: &str, args: &str) -> Result<Vec<Value>, String> {
    fs::write(folder.join("job.yaml"), template).unwrap();
    let text = migfit(folder, &format!("fold . --template job.yaml {args}"))?;
    fs::write(folder.join("jobs.yaml"), &text).unwrap();
    Ok(serde_saphyr::from_multiple(&text).unwrap())
}

/// Runs one index as the kubelet would, with `echo` in the place of Python.
fn run(job: &Value, index: u32) -> Option<String> {
    let container = &job["spec"]["template"]["spec"]["containers"][0];
    let text = |value: &Value| value.as_str().unwrap().replace("$$", "$");
    let words = ["command", "args"].map(|key| container[key].as_array().unwrap().iter().map(text));
    let words: Vec<_> = words
        .into_iter()
        .flatten()
        .map(|word| word.replace("python", "echo"))
        .collect();
    let env = container["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|variable| (text(&variable["name"]), text(&variable["value"])));
    let output = Command::new(&words[0])
        .args(&words[1..])
        .envs(env)
        .env("JOB_COMPLETION_INDEX", index.to_string())
        .output();
    output
        .ok()
        .filter(|output| output.status.success())
        .map(|output| String::from_utf8(output.stdout).unwrap())
}

#[test]
fn a_search_without_gpus_and_an_inference_job_for_each_bucket() {
    let odd = "b $(id) 'c'.json";
    let folder = campaign(&[
        (
            "a.json",
            json!([input("Small one", 10), input("large", 1000)]),
        ),
        (odd, input("b", 256)),
    ]);
    let out = folder.path().display().to_string();
    let jobs = fold(folder.path(), &TEMPLATE.replace("/data/out", &out), "").unwrap();
    let summary = |job: &Value| {
        let pod = &job["spec"]["template"];
        let gpus = &pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"];
        let size = &pod["metadata"]["annotations"]["migfit.io/size"];
        json!([
            job["metadata"]["name"],
            job["spec"]["completions"],
            gpus,
            size,
            job["spec"]["suspend"]
        ])
    };
    let expected = json!([
        ["screen-search", 2, null, null, null],
        ["screen-inference-256", 2, 1, "256", true],
        ["screen-inference-1024", 1, 1, "1024", true],
    ]);
    assert_eq!(jobs.iter().map(summary).collect::<Value>(), expected);

    let shared = "run_alphafold.py --model_dir=/data/weights --db_dir=/data/db";
    let search = format!(
        "{shared} --norun_inference --output_dir={out}/search --json_path=/data/in/{odd}\n"
    );
    assert_eq!(run(&jobs[0], 1), Some(search));
    assert_eq!(run(&jobs[1], 0), None, "the search has not run");
    fs::create_dir_all(folder.path().join("search/small_one")).unwrap();
    fs::write(
        folder.path().join("search/small_one/small_one_data.json"),
        "",
    )
    .unwrap();
    let found = format!("{out}/search/small_one/small_one_data.json");
    assert_eq!(
        run(&jobs[1], 0),
        Some(format!(
            "{shared} --norun_data_pipeline --output_dir={out} --json_path={found}\n"
        ))
    );

    let report = migfit(folder.path(), "explain -f jobs.yaml --gpu a100-80gb").unwrap();
    assert_eq!(
        report.matches("-> nvidia.com/mig-1g.10gb").count(),
        2,
        "{report}"
    );
    assert!(!report.contains("Warning"), "{report}");
}

#[test]
fn one_stage_can_be_printed_and_the_templates_buckets_count() {
    let folder = campaign(&[("a.json", input("a", 10))]);
    let template = TEMPLATE.replace("args: [", "args: [--buckets, '16,32', ");
    let template = template.replace(
        "  template:\n",
        "  template:\n    metadata: {annotations: {migfit.io/memory: 8Gi}}\n",
    );
    let [job] = &fold(folder.path(), &template, "--stage inference").unwrap()[..] else {
        panic!()
    };
    assert!(!job.to_string().contains("migfit.io/memory"));
    assert_eq!(
        (&job["metadata"]["name"], &job["spec"]["suspend"]),
        (&json!("screen-inference-16"), &Value::Null)
    );
}

#[test]
fn what_would_lose_results_or_not_run_is_refused() {
    let folder = campaign(&[("a.json", input("a", 10))]);
    for (from, to, expected) in [
        ("kind: Job", "kind: Pod", "job.yaml: it is no Job"),
        ("--output_dir=/data/out, ", "", "no --output_dir"),
        (
            "[python, run_alphafold.py]",
            "[sh, -c, python run_alphafold.py]",
            "shell string",
        ),
        (
            "name: screen",
            "{name: screen, labels: {kueue.x-k8s.io/queue-name: q}}",
            "one --stage at a time",
        ),
        ("nvidia.com/gpu: 1, ", "", "must ask for a GPU"),
    ] {
        let error = fold(folder.path(), &TEMPLATE.replace(from, to), "").unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    let twins = campaign(&[
        ("a.json", input("Fold 1", 10)),
        ("b.json", input("fold_1", 10)),
    ]);
    assert!(
        fold(twins.path(), TEMPLATE, "")
            .unwrap_err()
            .contains("./a.json and ./b.json: two jobs are called")
    );
}
