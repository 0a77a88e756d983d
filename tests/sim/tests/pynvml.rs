//! Has NVIDIA's own Python client drive the simulated driver, which checks its ABI independently.

use std::path::Path;
use std::process::Command;

#[test]
fn nvidias_client_agrees_with_the_simulated_driver() {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let client = here.join("../../.tools/python");
    assert!(
        client.join("pynvml.py").exists(),
        "run `tests/cluster/fetch-tools pynvml` first"
    );
    let state = tempfile::tempdir().unwrap();
    let library = std::env::current_exe()
        .unwrap()
        .with_file_name("libnvidia_ml.so");
    std::fs::copy(library, state.path().join("libnvidia-ml.so.1")).unwrap();
    let status = Command::new("python3")
        .arg(here.join("tests/check_with_pynvml.py"))
        .envs([
            ("PYTHONPATH", &*client),
            ("LD_LIBRARY_PATH", state.path()),
            ("NVIDIA_SIM_DIR", state.path()),
        ])
        .envs([
            ("SIM_CONTROL", env!("CARGO_BIN_EXE_sim-control")),
            ("SIM_JOB", env!("CARGO_BIN_EXE_sim-job")),
        ])
        .status();
    assert!(status.unwrap().success());
}
