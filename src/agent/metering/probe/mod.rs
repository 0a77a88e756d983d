//! The probe's folder: the script that Python loads, and the socket that it reports to.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use crate::frameworks::{Env, Framework};

const SCRIPT: &str = include_str!("sitecustomize.py");

/// Every GPU container can reach the socket, so what one of them can make the agent hold is limited.
const LONGEST_REPORT: u64 = 512;
const MOST_CONNECTIONS: usize = 256;
const PATIENCE: Duration = Duration::from_secs(1);
/// Keeps a process that is about to exit until the sampler has seen its whole pool.
const LAST_SAMPLE: Duration = Duration::from_millis(300);

/// A running program may have loaded an earlier release's script, so fields can only be added.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ProbeReport {
    pub framework: Framework,
    #[serde(rename = "live")]
    pub live_bytes: u64,
    #[serde(rename = "pool")]
    pub pool_bytes: Option<u64>,
    /// The process is exiting.
    #[serde(rename = "last")]
    pub is_last: bool,
    /// No peak can have gone uncounted.
    #[serde(rename = "exact")]
    pub is_exact: bool,
    #[serde(default)]
    pub env: Env,
}

impl ProbeReport {
    pub fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok()
    }
}

/// Fills the folder, and from then on passes on each report with its sender's PID.
pub fn serve(
    folder: &Path,
    on_report: impl Fn(u32, ProbeReport) + Send + Sync + 'static,
) -> Result<()> {
    let listener =
        install(folder).with_context(|| format!("cannot put the probe in {}", folder.display()))?;
    let (on_report, connections) = (
        Arc::new(on_report),
        Arc::new(Semaphore::new(MOST_CONNECTIONS)),
    );
    tokio::spawn(async move {
        loop {
            let Ok((mut stream, _)) = listener.accept().await else {
                tokio::time::sleep(PATIENCE).await;
                continue;
            };
            let Ok(permit) = connections.clone().try_acquire_owned() else {
                continue;
            };
            let on_report = on_report.clone();
            tokio::spawn(async move {
                if let Some((pid, report)) = receive(&mut stream).await {
                    if report.is_last {
                        tokio::time::sleep(LAST_SAMPLE).await;
                    }
                    on_report(pid, report);
                }
                drop((stream, permit));
            });
        }
    });
    Ok(())
}

/// The folder itself stays, since running containers have it mounted.
fn install(folder: &Path) -> std::io::Result<UnixListener> {
    let [new, script, socket] =
        ["new", "sitecustomize.py", "agent.sock"].map(|name| folder.join(name));
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    fs::write(&new, SCRIPT)?;
    fs::set_permissions(&new, Permissions::from_mode(0o644))?;
    fs::rename(new, script)?;
    let _ = fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    Ok(listener)
}

async fn receive(stream: &mut UnixStream) -> Option<(u32, ProbeReport)> {
    let pid = stream.peer_cred().ok()?.pid()?.try_into().ok()?;
    let (mut reader, mut line) = (BufReader::new(stream.take(LONGEST_REPORT)), Vec::new());
    tokio::time::timeout(PATIENCE, reader.read_until(b'\n', &mut line))
        .await
        .ok()?
        .ok()?;
    Some((pid, ProbeReport::parse(&line)?))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_report_comes_with_its_senders_pid_and_anything_else_is_dropped() {
        let (folder, (sender, reports)) =
            (tempfile::tempdir().unwrap(), std::sync::mpsc::channel());
        serve(folder.path(), move |pid, report| {
            sender.send((pid, report.live_bytes)).unwrap()
        })
        .unwrap();
        let good = r#"{"framework": "jax", "live": 7, "pool": null, "last": false, "exact": true, "pid": 1}"#;
        for message in [
            format!("{}{good}", " ".repeat(512)),
            good.replace('7', "-7"),
            "\0".into(),
            good.into(),
        ] {
            let mut stream = UnixStream::connect(folder.path().join("agent.sock"))
                .await
                .unwrap();
            stream
                .write_all(format!("{message}\n").as_bytes())
                .await
                .unwrap();
            let _hung_up = stream.read_u8().await;
        }
        assert_eq!(
            reports.try_iter().collect::<Vec<_>>(),
            [(std::process::id(), 7)]
        );
    }
}
