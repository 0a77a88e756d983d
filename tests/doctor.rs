//! `migfit doctor` on a node, with the simulated driver.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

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
