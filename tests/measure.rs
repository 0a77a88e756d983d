//! `migfit measure`, on the simulated driver with the stand-in for JAX.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use self::machine::{Machine, built};

#[path = "support/machine.rs"]
mod machine;

impl Machine {
    fn new() -> Self {
        Self::with_cards("a100-80gb")
    }

    fn measuring(&self, args: &[&str]) -> Command {
        let mut command = self.command(&built("migfit"));
        command.arg("measure").args(args);
        command
    }

    /// Without root. The exit code, standard output, and standard error with single spaces.
    fn measure(&self, args: &str) -> (i32, String, String) {
        self.measure_with(&[], args)
    }

    fn measure_with(&self, env: &[(&str, &str)], args: &str) -> (i32, String, String) {
        let output = self
            .measuring(&args.split(' ').collect::<Vec<_>>())
            .env("NVIDIA_SIM_CALLER", "user")
            .envs(env.iter().copied())
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        (
            output.status.code().unwrap(),
            String::from_utf8(output.stdout).unwrap(),
            errors,
        )
    }

    fn trace(&self) -> PathBuf {
        self.0.path().join("trace.csv")
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text}");
    }
}

#[test]
fn prints_the_live_peak_the_slices_and_the_annotation() {
    let (code, output, report) = Machine::new().measure("-- python3 -m train");
    assert_eq!(code, 0, "{report}");
    assert_eq!(
        output,
        "running on a GPU of 81920 MiB with Options { preallocate: false, fraction: 0.75 }\ndone\n"
    );
    assert_has(
        &report,
        &[
            "Peak: 10.4 GiB on gpu0",
            "Live peak: 5.4 GiB",
            "Fragmentation: 4.6 GiB",
        ],
    );
    assert_has(
        &report,
        &[
            "a100-80gb 1g.10gb, 7 to a card",
            "t4 the whole card",
            "migfit.io/memory: 6996Mi",
        ],
    );
}

#[test]
fn where_the_driver_lists_no_process_the_rise_in_memory_counts() {
    let machine = Machine::new();
    machine.control("fault nvmlDeviceGetComputeRunningProcesses_v3 --code 4");
    assert_has(
        &machine.measure("python3 train.py").2,
        &["the rise in", "migfit.io/memory: 6996Mi"],
    );
}

#[test]
fn a_slice_is_measured_from_the_host_and_from_a_container_that_has_only_that() {
    let machine = Machine::with_cards("t4,a100-80gb:mig");
    machine.control("carve 1 1g.10gb 0 --compute 0");
    machine.control("carve 1 3g.40gb 4 --compute 2");
    let cards = machine.cards();
    let slice = cards[1]["instances"][1]["compute"]["uuid"]
        .as_str()
        .unwrap();
    let on_host = machine.measure(&format!(
        "env NVIDIA_VISIBLE_DEVICES={slice} python3 train.py"
    ));
    assert_has(
        &on_host.2,
        &[
            "10.3 GiB on gpu1/3g.40gb (MIG device 1)",
            "Live peak: 5.4 GiB",
        ],
    );
    let inside = machine.measure_with(&[("NVIDIA_VISIBLE_DEVICES", slice)], "python3 train.py");
    assert_has(
        &inside.2,
        &[
            "10.3 GiB on gpu0/3g.40gb (MIG device 0)",
            "migfit.io/memory:",
        ],
    );
}

#[test]
fn a_card_that_is_lost_is_skipped() {
    let machine = Machine::with_cards("h100-80gb,h100-80gb");
    machine.control("lose 1");
    let (_, _, report) = machine.measure("python3 train.py");
    assert_has(&report, &["skipping gpu1", "migfit.io/memory: 6996Mi"]);
    machine.control("lose 0");
    let (code, output, error) = machine.measure("echo ran");
    assert_eq!((code, &*output), (1, ""));
    assert_has(&error, &["fell off the bus"]);
}

#[test]
fn a_card_that_hangs_or_is_lost_during_the_run_spoils_only_its_own_peak() {
    for (failure, expected) in [
        ("hang 1", "migfit.io/memory: 6996Mi"),
        ("lose 1", "migfit.io/memory: 6996Mi"),
        ("lose 0", "the driver did not answer throughout"),
    ] {
        let machine = Machine::with_cards("a100-80gb,t4");
        let control = built("sim-control").display().to_string();
        let script = format!("python3 train.py; {control} {failure}; sleep 1");
        fs::write(machine.0.path().join("run.sh"), script).unwrap();
        assert_has(&machine.measure("sh run.sh").2, &[expected]);
    }
}

#[test]
fn a_card_that_shares_its_memory_with_the_host_is_measured() {
    let (_, _, report) = Machine::with_cards("gb10").measure("python3 train.py");
    assert_has(&report, &["Peak: 10.4 GiB on gpu0"]);
}

#[test]
fn builds_a_curve_from_successful_runs_alone() {
    let machine = Machine::new();
    let job = built("sim-job").display().to_string();
    machine.measure("--size 8 --append trace.csv -- python3 train.py");
    machine.measure(&format!(
        "--append trace.csv --workload =a,b -- {job} --seconds=1"
    ));
    let (code, _, report) = machine.measure("--size 16 --append trace.csv -- python3 train.py 3");
    assert_eq!(code, 3);
    assert_has(
        &report,
        &["unknown: the command failed", "nothing was added"],
    );
    let text = fs::read_to_string(machine.trace()).unwrap();
    let rows: Vec<_> = text
        .lines()
        .map(|line| line.rsplitn(3, ',').last().unwrap())
        .collect();
    assert_eq!(
        rows,
        ["workload,size,peak_mib", "train,8,5972", "\"'=a,b\",,6586"]
    );
}

#[test]
fn what_cannot_work_is_refused_before_the_command_runs() {
    let machine = Machine::new();
    fs::write(machine.trace(), "name;age\n").unwrap();
    let (code, output, error) = machine.measure("--append trace.csv -- echo ran");
    assert_eq!(
        (
            code,
            &*output,
            &*fs::read_to_string(machine.trace()).unwrap()
        ),
        (1, "", "name;age\n")
    );
    assert_has(&error, &["trace.csv: its first line is not"]);
    fs::write(
        machine.trace(),
        "workload,size,peak_mib,seconds,start_s\nTotal,,9,9,\n",
    )
    .unwrap();
    assert_has(
        &machine.measure("--append trace.csv -- true").2,
        &["a row of totals"],
    );
    assert_eq!(machine.measure("no-such-program").0, 127);
    assert_has(
        &machine.measure("true").2,
        &["no process of the command was seen on a GPU"],
    );

    machine.control("fault nvmlInit_v2 --code 9");
    let (code, output, error) = machine.measure("echo ran");
    assert_eq!((code, &*output), (1, ""));
    assert_has(&error, &["no usable NVIDIA driver"]);
}

#[test]
fn a_request_to_stop_reaches_the_command() {
    let machine = Machine::new();
    let mut child = machine
        .measuring(&["sh", "-c", "echo up; exec sleep 600"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(child.stdout.take().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    rustix::process::kill_process(
        rustix::process::Pid::from_child(&child),
        rustix::process::Signal::TERM,
    )
    .unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(143));
}

#[test]
fn a_run_is_added_only_where_replay_will_read_it() {
    let machine = Machine::new();
    let trace = |rows: &[u8]| [b"workload,size,peak_mib,seconds,start_s\n", rows].concat();
    for (rows, workload, expected) in [
        (&b"caf\xe9,,1,1,0"[..], "thé", "it is in windows-1252"),
        (b"caf\xe9,,1,1,0", "tea", "no process of the command"),
        (
            b"a,,1,1,0\nb,,1,2,0\nSumme aller,,1,3,0",
            "a",
            "a row of totals",
        ),
        (
            b"a,,1,1,0\nb,,1,2,0\nsummarize,,9,3,0",
            "a",
            "no process of the command",
        ),
        (b"a,,much,1,0", "a", "line 2: peak_mib"),
    ] {
        fs::write(machine.trace(), trace(rows)).unwrap();
        let args = format!("--append trace.csv --workload {workload} -- true");
        assert_has(&machine.measure(&args).2, &[expected]);
    }
}
