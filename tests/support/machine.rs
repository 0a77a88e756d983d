//! A machine with the simulated driver and the stand-in for JAX, and no Kubernetes.

use std::fs;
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
        let (folder, python) = (
            machine.0.path(),
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sim/python"),
        );
        fs::create_dir(folder.join("jax"))
            .and(fs::create_dir(folder.join("jaxlib")))
            .unwrap();
        for name in ["libnvidia-ml.so.1", "jaxlib/backend.so"] {
            fs::copy(built("libnvidia_ml.so"), folder.join(name)).unwrap();
        }
        for name in ["train.py", "jax/__init__.py"] {
            fs::copy(python.join(name), folder.join(name)).unwrap();
        }
        machine.control(&format!("init machine {cards}"));
        machine
    }

    fn program(&self, path: &Path) -> Command {
        let mut command = Command::new(path);
        command.envs(
            ["NVIDIA_SIM_DIR", "LD_LIBRARY_PATH", "PYTHONPATH"].map(|name| (name, self.0.path())),
        );
        command
    }

    /// Runs in the machine's folder, and sees its first card.
    pub fn command(&self, path: &Path) -> Command {
        let mut command = self.program(path);
        command.current_dir(&self.0).env(
            "NVIDIA_VISIBLE_DEVICES",
            self.cards()[0]["uuid"].as_str().unwrap(),
        );
        command
    }

    pub fn control(&self, args: &str) -> Vec<u8> {
        let output = self
            .program(&built("sim-control"))
            .args(args.split(' '))
            .output()
            .unwrap();
        assert!(output.status.success());
        output.stdout
    }

    pub fn cards(&self) -> Value {
        serde_json::from_slice::<Value>(&self.control("show")).unwrap()["cards"].take()
    }
}
