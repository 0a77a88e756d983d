//! The whole log of every container of migfit's that a cluster has run.
//!
//! A kubelet removes the logs of deleted pods and of all but the last dead container, so each file is held open
//! from the time that it appears on its node.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::OWN_NAMESPACE;

pub const PANIC: &str = "panicked";
/// Whatever a test is about, migfit must not panic, and must have the rights that it uses.
pub const TROUBLE: &[&str] = &[
    PANIC,
    "cannot list resource",
    "forbidden: User",
    "ValidatingAdmissionPolicy",
];

pub struct ContainerLog {
    pub pod: String,
    /// `agent` or `controller`.
    pub container: String,
    pub text: String,
}

pub struct Logs {
    state: PathBuf,
    /// By inode too, since a file that is rotated gives its name to the next.
    files: Mutex<BTreeMap<(PathBuf, u64), File>>,
}

/// Nothing, if the folder is not there yet or is there no more.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// The runtime puts the time and the stream before each line, then `F`, or `P` for a part of a long one.
fn without_prefixes(log: &str) -> String {
    let mut text = String::new();
    for line in log.split_inclusive('\n') {
        match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            [_, _, "P", part] => text += part.trim_end_matches('\n'),
            [_, _, _, rest] => text += rest,
            _ => {}
        }
    }
    text
}

impl Logs {
    pub fn follow(state: &Path) -> Arc<Self> {
        let logs = Arc::new(Self {
            state: state.to_owned(),
            files: Mutex::default(),
        });
        let followed = Arc::downgrade(&logs);
        std::thread::spawn(move || {
            while let Some(logs) = followed.upgrade() {
                logs.open_new_files();
                std::thread::sleep(Duration::from_millis(250));
            }
        });
        logs
    }

    fn open_new_files(&self) {
        let paths = entries(&self.state)
            .flat_map(|host| entries(&host.join("files/var/log/pods")))
            .filter(|pod| name(pod).split('_').next() == Some(OWN_NAMESPACE))
            .flat_map(|pod| entries(&pod))
            .flat_map(|container| entries(&container))
            .filter(|path| name(path).ends_with(".log"));
        for path in paths {
            if let Ok(file) = File::open(&path) {
                let inode = file.metadata().unwrap().ino();
                self.files
                    .lock()
                    .unwrap()
                    .entry((path, inode))
                    .or_insert(file);
            }
        }
    }

    pub fn read(&self) -> Vec<ContainerLog> {
        self.open_new_files();
        let mut logs = Vec::new();
        for ((path, _), file) in self.files.lock().unwrap().iter_mut() {
            let mut bytes = Vec::new();
            file.rewind().unwrap();
            file.read_to_end(&mut bytes).unwrap();
            let container = path.parent().unwrap();
            logs.push(ContainerLog {
                pod: name(container.parent().unwrap())
                    .split('_')
                    .nth(1)
                    .unwrap()
                    .to_owned(),
                container: name(container).to_owned(),
                text: without_prefixes(&String::from_utf8_lossy(&bytes)),
            });
        }
        logs
    }
}

/// Each line that shows one of the signs, and each part of migfit of which nothing could be read.
pub fn complaints(logs: &[ContainerLog], signs: &[&str]) -> Vec<String> {
    let mut complaints = Vec::new();
    for part in ["agent", "controller"] {
        if !logs
            .iter()
            .any(|log| log.container == part && !log.text.is_empty())
        {
            complaints.push(format!("no log of the {part} could be read"));
        }
    }
    for log in logs {
        for line in log.text.lines() {
            if signs.iter().any(|sign| line.contains(sign)) {
                complaints.push(format!("{}: {line}", log.pod));
            }
        }
    }
    complaints
}

#[test]
fn an_empty_log_or_a_panic_in_a_container_that_is_gone_is_a_complaint() {
    let state = tempfile::tempdir().unwrap();
    let logs = Logs::follow(state.path());
    let write = |container: &str, file: &str, lines: &str| {
        let pod = format!("node-1/files/var/log/pods/{OWN_NAMESPACE}_migfit-{container}_uid");
        let folder = state.path().join(pod).join(container);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(file), lines).unwrap();
        folder.join(file)
    };
    write("agent", "1.log", "time stdout F serving\n");
    write("controller", "0.log", "");
    assert_eq!(
        complaints(&logs.read(), TROUBLE),
        ["no log of the controller could be read"]
    );
    write("controller", "0.log", "time stdout F leading\n");
    assert_eq!(complaints(&logs.read(), TROUBLE), [""; 0]);

    let earlier = write(
        "agent",
        "0.log",
        "time stderr P main pani\ntime stderr F cked at\n",
    );
    logs.open_new_files();
    fs::remove_file(earlier).unwrap();
    assert_eq!(
        complaints(&logs.read(), TROUBLE),
        ["migfit-agent: main panicked at"]
    );
}
