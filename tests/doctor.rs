//! `migfit doctor` on a node, with the simulated driver.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use self::machine::{Machine, built};

#[path = "support/machine.rs"]
mod machine;

fn doctor(machine: &Machine, flag: &str) -> (bool, String) {
    let socket = machine.0.path().join("kubelet.sock");
    let output = machine
        .command(&built("migfit"))
        .args([
            "doctor",
            flag,
            "--device-plugin-dir=.",
            "--pod-resources-socket",
        ])
        .arg(socket)
        .output()
        .unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stdout).unwrap(),
    )
}

#[test]
fn the_trial_takes_free_room_on_an_idle_card_and_leaves_everything_as_it_was() {
    let machine = Machine::with_cards("t4,a100-80gb,a100-80gb:mig,h100-80gb:mig");
    machine.control("carve 2 1g.10gb 0 --compute 0");
    machine.control("carve 3 4g.40gb 0 --compute 3");
    let uuid = machine.cards()[2]["instances"][0]["compute"]["uuid"].take();
    let mut job = machine.command(&built("sim-job"));
    let mut job = job
        .arg("--seconds=60")
        .env("NVIDIA_VISIBLE_DEVICES", uuid.as_str().unwrap())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    assert!(
        BufReader::new(job.stdout.take().unwrap())
            .lines()
            .any(|line| line.unwrap().starts_with("pool"))
    );
    let before = machine.cards();
    let [(_, looked), (succeeded, tried)] =
        ["--local", "--carve"].map(|flag| doctor(&machine, flag));
    let after = machine.cards();
    job.kill().and_then(|()| job.wait()).unwrap();

    assert!(
        succeeded && tried.contains("gpu3/1g.10gb@4 was made in"),
        "{tried}"
    );
    assert_eq!(after, before);
    assert!(
        looked.contains("gpu0 (Tesla T4) has no MIG") && looked.contains("nvidia-smi -i 1 -mig 1"),
        "{looked}"
    );
    assert!(!looked.contains("was made"));
}

#[test]
fn each_failure_is_named_with_its_remedy_and_fails_the_command() {
    for (cards, setup, expected) in [
        ("a100-80gb", "show", "no card is in MIG mode"),
        (
            "a100-80gb:mig",
            "carve 0 7g.80gb 0 --compute 4",
            "has room for another slice",
        ),
        (
            "a100-80gb:mig",
            "fault nvmlInit_v2 --code 9",
            "Install NVIDIA's driver",
        ),
        (
            "a100-80gb:mig",
            "fault nvmlDeviceCreateGpuInstanceWithPlacement --code 4",
            "CAP_SYS_ADMIN and /dev",
        ),
        (
            "a100-80gb:mig",
            "fault nvmlComputeInstanceDestroy --code 19",
            "it is left on the card",
        ),
    ] {
        let machine = Machine::with_cards(cards);
        machine.control(setup);
        let (succeeded, said) = doctor(&machine, "--carve");
        assert!(!succeeded && said.contains(expected), "{setup}: {said}");
    }
}

#[test]
fn nothing_is_carved_beside_an_agent_that_serves_or_a_kubelet_that_cannot_be_asked() {
    let [served, mute] = [(); 2].map(|()| Machine::with_cards("a100-80gb:mig"));
    let _agent =
        std::os::unix::net::UnixListener::bind(served.0.path().join("migfit-gpu.sock")).unwrap();
    std::fs::write(mute.0.path().join("kubelet.sock"), "").unwrap();
    for machine in [&served, &mute] {
        let (succeeded, said) = doctor(machine, "--carve");
        assert!(!succeeded && said.contains("not tried"), "{said}");
    }
}

#[test]
fn each_sick_card_is_named_with_its_remedy_and_holds_up_no_other() {
    let machine = Machine::with_cards("a100-80gb,a100-80gb,a100-80gb,a100-80gb:mig");
    for fault in ["lose 0", "event 1", "hang 2"] {
        machine.control(fault);
    }
    let (succeeded, said) = doctor(&machine, "--carve");
    for (card, remedy) in [
        ("cannot read card 0", "seating"),
        ("gpu1 waits for a reset", "ROW_REMAPPER"),
        ("gpu2 does not answer", "Xid"),
    ] {
        let mut lines = said.lines().skip_while(|line| !line.contains(card));
        assert!(
            lines.nth(1).is_some_and(|line| line.contains(remedy)),
            "{said}"
        );
    }
    assert!(!succeeded && said.contains("was made in"), "{said}");
}

#[test]
fn without_root_the_report_has_each_device_and_only_carving_is_refused() {
    let machine = Machine::with_cards("a100-80gb:mig,t4");
    machine.control("carve 0 1g.10gb 0 --compute 0");
    let as_user = |flag| {
        let mut command = machine.command(&built("migfit"));
        command.args([
            "doctor",
            flag,
            "-ojson",
            "--pod-resources-socket=none",
            "--device-plugin-dir=.",
        ]);
        let output = command
            .env("NVIDIA_SIM_CALLER", "user")
            .env("NVIDIA_VISIBLE_DEVICES", "all")
            .output()
            .unwrap();
        let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        (output.status.success(), findings)
    };
    let (succeeded, findings) = as_user("--local");
    let cards: Vec<_> = findings.iter().filter_map(|it| it.get("card")).collect();
    let uuid = machine.cards()[0]["instances"][0]["compute"]["uuid"].take();
    assert!(succeeded, "{findings:?}");
    assert_eq!(
        cards[0]["devices"],
        json!([{"uuid": uuid, "memoryMib": 9728}])
    );
    assert_eq!(
        [&cards[0]["mig"], &cards[1]["mig"]],
        [&json!(true), &Value::Null]
    );
    assert_eq!(
        findings.last().unwrap()["versions"]["migfit"],
        env!("CARGO_PKG_VERSION")
    );

    let (succeeded, findings) = as_user("--carve");
    assert!(!succeeded && json!(findings).to_string().contains("Carving needs root"));
}

#[test]
fn a_library_is_found_under_the_driver_root_and_an_old_driver_is_a_problem() {
    let machine = Machine::with_cards("t4");
    machine.control("init --driver 535.98 machine t4");
    let (library, folder) = ("libnvidia-ml.so.1", machine.0.path());
    std::fs::create_dir_all(folder.join("root/lib64")).unwrap();
    std::fs::rename(
        folder.join(library),
        folder.join("root/lib64").join(library),
    )
    .unwrap();
    for (root, expected) in [
        ("root", "has driver 535.98, which is too old"),
        ("jax", "cannot load NVIDIA's driver library from jax"),
    ] {
        let mut command = machine.command(&built("migfit"));
        command.args(["doctor", "--local", "--pod-resources-socket=none"]);
        let output = command.env("MIGFIT_DRIVER_ROOT", root).output().unwrap();
        let said = String::from_utf8(output.stdout).unwrap();
        assert!(
            !output.status.success() && said.contains(expected),
            "{said}"
        );
    }
}
