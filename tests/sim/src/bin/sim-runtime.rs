//! Stands in for NVIDIA's container runtime: it gives the driver to a container that sets
//! NVIDIA_VISIBLE_DEVICES, refuses one that names a missing device, and leaves the rest to runc.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use nvidia_ml::store::{self, DEFAULT_FOLDER};
use serde_json::{Value, json};

fn add_driver(config_path: &Path) -> Result<()> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(config_path)?)?;
    let env = config["process"]["env"].as_array().into_iter().flatten();
    let mut values = env.filter_map(|pair| pair.as_str()?.strip_prefix("NVIDIA_VISIBLE_DEVICES="));
    let devices = values.next_back().unwrap_or_default();
    let library = Path::new(DEFAULT_FOLDER).join("libnvidia-ml.so.1");
    if matches!(devices, "" | "void") {
        return Ok(());
    }
    let devices = devices.to_owned();
    // The kernel's files show in a container whenever the module is loaded, even if that is later.
    if devices == "all" && Path::new(DEFAULT_FOLDER).join("proc").exists() {
        // runc refuses mounts under /proc, so NVIDIA's runtime uses a hook too.
        let script = format!(
            "for name in devices driver; do mount --bind {DEFAULT_FOLDER}/proc/$name \"$0/proc/$name\"; done"
        );
        let hook = json!({"path": "/bin/sh", "args": ["sh", "-ec", script, config_path.with_file_name("rootfs")]});
        config["hooks"]["createContainer"] = json!([hook]);
    }
    if library.exists() {
        mount_library(&mut config, &library, &devices)?;
    }
    Ok(std::fs::write(config_path, config.to_string())?)
}

fn mount_library(config: &mut Value, library: &Path, devices: &str) -> Result<()> {
    for uuid in devices
        .split(',')
        .filter(|name| !matches!(*name, "all" | "none"))
    {
        if store::transact(|world| world.device_by_uuid(uuid))?.is_none() {
            bail!("unknown device {uuid}");
        }
    }
    let mounts = config["mounts"].as_array_mut().context("no mounts")?;
    mounts.extend([
        json!({"source": DEFAULT_FOLDER, "destination": DEFAULT_FOLDER, "options": ["rbind"]}),
        json!({"source": library, "destination": "/usr/lib/libnvidia-ml.so.1", "options": ["bind", "ro"]}),
    ]);
    Ok(())
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    if let Some(pair) = args.windows(2).find(|pair| pair[0] == "--bundle") {
        add_driver(&Path::new(&pair[1]).join("config.json"))?;
    }
    Err(Command::new("runc").args(args).exec()).context("cannot run runc")
}
