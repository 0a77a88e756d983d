//! Gives a test a simulated driver of its own.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

const IS_CHILD: &str = "MIGFIT_TEST_HAS_DRIVER";

fn built(name: &str) -> PathBuf {
    let test = env::current_exe().unwrap();
    let path = test.parent().unwrap().with_file_name(name);
    assert!(path.exists(), "run `make build` first");
    path
}

/// A process finds its libraries by the environment that it started with, so the calling test runs
/// again in a child.
pub fn on_driver(version: &str, cards: &str, test: impl Future<Output = ()>) {
    if env::var_os(IS_CHILD).is_some() {
        control(&format!("init --driver {version} machine {cards}"));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(2).enable_all().build().unwrap();
        // A runtime that is dropped waits for a call that hangs.
        return Box::leak(Box::new(runtime)).block_on(test);
    }
    let folder = tempfile::tempdir().unwrap();
    fs::copy(
        built("libnvidia_ml.so"),
        folder.path().join("libnvidia-ml.so.1"),
    )
    .unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .envs([IS_CHILD, "NVIDIA_SIM_DIR", "LD_LIBRARY_PATH"].map(|name| (name, folder.path())))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed"), "{}\n{text}", output.status);
}

pub fn control(args: &str) -> String {
    let mut command = Command::new(built("sim-control"));
    let output = command.args(args.split(' ')).output().unwrap();
    assert!(output.status.success(), "{args}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A stand-in for JAX, which ends when this is dropped.
pub struct Job(pub Child);

impl Job {
    /// Returns once it holds this part of the device.
    pub fn start(uuid: &str, fraction: &str) -> Self {
        let mut child = Command::new(built("sim-job"))
            .arg("--seconds=300")
            .envs([
                ("NVIDIA_VISIBLE_DEVICES", uuid),
                ("XLA_CLIENT_MEM_FRACTION", fraction),
            ])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("pool:")));
        Self(child)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.kill().and(self.0.wait()).unwrap();
    }
}
