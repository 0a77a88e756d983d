//! The device numbers of the driver's kernel module, and the files that tell of them.

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use crate::world::{Device, World};

const CARD_MAJOR: u32 = 195;
const CAPABILITY_MAJOR: u32 = 236;
const UNIFIED_MEMORY_MAJOR: u32 = 510;

/// Backwards, since on hardware it need not be the card's index.
pub fn card_minor(world: &World, card: usize) -> u32 {
    (world.cards.len() - 1 - card) as u32
}

/// Its compute instances follow.
fn instance_minor(card_minor: u32, instance: u32) -> u32 {
    3 + 135 * card_minor + 9 * instance
}

/// What stands in for /proc/devices and /proc/driver.
pub fn write_proc(folder: &Path) -> io::Result<()> {
    let mut minors = String::from("config 1\nmonitor 2\n");
    for (card, instance) in (0..32).flat_map(|card| (0..15).map(move |instance| (card, instance))) {
        let first = instance_minor(card, instance);
        let _ = writeln!(minors, "gpu{card}/gi{instance}/access {first}");
        for compute in 0..8 {
            let _ = writeln!(
                minors,
                "gpu{card}/gi{instance}/ci{compute}/access {}",
                first + 1 + compute
            );
        }
    }
    fs::create_dir_all(folder.join("driver/nvidia-caps"))?;
    fs::write(folder.join("driver/nvidia-caps/mig-minors"), minors)?;
    let majors = format!(
        "{CARD_MAJOR} nvidia\n{CAPABILITY_MAJOR} nvidia-caps\n{UNIFIED_MEMORY_MAJOR} nvidia-uvm"
    );
    fs::write(
        folder.join("devices"),
        format!("Character devices:\n{majors}\n"),
    )
}

/// The UUIDs of the devices for which this container has every device node.
pub fn reachable(world: &World) -> Vec<String> {
    let has = |name: &str, major, minor| {
        fs::metadata(format!("/dev/{name}"))
            .is_ok_and(|node| node.rdev() == libc::makedev(major, minor))
    };
    let is_reachable = |Device { card, instance }| {
        let minor = card_minor(world, card);
        let mut capabilities = instance
            .into_iter()
            .flat_map(|id| [0, 1].map(|next| instance_minor(minor, id) + next));
        has("nvidiactl", CARD_MAJOR, 255)
            && has("nvidia-uvm", UNIFIED_MEMORY_MAJOR, 0)
            && has(&format!("nvidia{minor}"), CARD_MAJOR, minor)
            && capabilities.all(|minor| {
                has(
                    &format!("nvidia-caps/nvidia-cap{minor}"),
                    CAPABILITY_MAJOR,
                    minor,
                )
            })
    };
    let uuids = world.cards.iter().flat_map(|card| {
        let slices = card
            .instances
            .iter()
            .filter_map(|instance| Some(&instance.compute.as_ref()?.uuid));
        slices.chain((!card.mig).then_some(&card.uuid))
    });
    uuids
        .filter(|uuid| world.device_by_uuid(uuid).is_some_and(is_reachable))
        .cloned()
        .collect()
}
