//! A machine with the simulated driver, and no Kubernetes.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

pub struct Machine(pub tempfile::TempDir);

pub fn built(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_migfit")).with_file_name(name);
    assert!(path.exists(), "run `make build` first");
    path
}

impl Machine {
    pub fn with_cards(cards: &str) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        std::fs::copy(built("libnvidia_ml.so"), machine.0.path().join("libnvidia-ml.so.1")).unwrap();
        machine.control(&format!("init machine {cards}"));
        machine
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(built(name));
        command.envs(["NVIDIA_SIM_DIR", "LD_LIBRARY_PATH"].map(|name| (name, self.0.path())));
        command
    }

    pub fn control(&self, args: &str) -> Vec<u8> {
        let output = self.program("sim-control").args(args.split(' ')).output().unwrap();
        assert!(output.status.success());
        output.stdout
    }

    pub fn cards(&self) -> Value {
        serde_json::from_slice::<Value>(&self.control("show")).unwrap()["cards"].take()
    }
}
