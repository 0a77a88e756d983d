//! Makes one slice and destroys it again, with the calls that the agent uses.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;

use super::finding::Finding;
use super::remedies;
use crate::api::gpu_node::device_label;
use crate::device::Slice;
use crate::nvml::{DeviceState, Driver, DriverError, NvmlCard, NvmlDevice};
use crate::planner::{self, Occupancy};

pub fn create_and_destroy(driver: Driver, indices: impl Iterator<Item = u32>) -> Finding {
    let (cards, errors): (Vec<_>, Vec<_>) = indices
        .map(|index| driver.read_card(index))
        .partition_result();
    let mut idle = cards.iter().filter(|card| {
        card.mig_mode.is_on() && card.devices.iter().all(|device| is_idle(card, device))
    });
    let Some((card, slice)) =
        idle.find_map(|card| Some((card.index, smallest_in_free_room(card)?)))
    else {
        if let Some(error) = errors.first() {
            return Finding::problem(
                "carve",
                error.to_string(),
                remedies::for_card(error.problem()),
            );
        }
        return Finding::problem(
            "carve",
            "no card is in MIG mode, idle, and has room for another slice",
            "On an idle card, turn MIG on with nvidia-smi -mig 1, or make room with nvidia-smi mig -dci and -dgi. This check destroys no slice but its own.",
        );
    };
    let name = device_label(card, Some(&slice));
    match round_trip(driver, card, &slice) {
        Ok(story) => Finding::ok("carve", format!("{name} {story}")),
        Err(error) => {
            let cause = error.downcast_ref().and_then(DriverError::problem);
            Finding::problem(
                "carve",
                format!("{name}: {error:#}"),
                remedies::for_card(cause),
            )
        }
    }
}

fn is_idle(card: &NvmlCard, device: &NvmlDevice) -> bool {
    match card.meter(device) {
        Some(meter) => meter
            .processes()
            .is_ok_and(|processes| processes.is_empty()),
        None => device.state == DeviceState::HalfMade,
    }
}

fn smallest_in_free_room(card: &NvmlCard) -> Option<Slice> {
    let present = card
        .devices
        .iter()
        .filter_map(|device| Some((device.slice.as_ref()?, Occupancy::Busy)));
    let layout = planner::CardLayout::new(&card.model, present);
    let open = card
        .model
        .plain_profiles()
        .filter_map(|profile| Some((profile, layout.open_starts(profile).next()?)));
    open.min_by_key(|(profile, _)| profile.memory)
        .map(|(profile, start)| profile.at(start))
}

fn round_trip(driver: Driver, card: u32, slice: &Slice) -> Result<String> {
    let read = || anyhow::Ok(driver.read_card(card)?);
    let started = Instant::now();
    driver.create(card, slice)?;
    let making = started.elapsed();
    let reading = read().and_then(|card| {
        let device = card
            .devices
            .iter()
            .find(|device| device.slice.as_ref() == Some(slice))
            .context("the driver does not list it")?;
        let (Some(uuid), Some(meter)) = (device.uuid(), card.meter(device)) else {
            return Err(anyhow!("it has no MIG device"));
        };
        meter.processes()?;
        Ok(format!(
            "{uuid} with {} of {} in use",
            meter.used()?,
            device.memory
        ))
    });
    let started = Instant::now();
    driver
        .destroy(card, slice)
        .context("it is left on the card; remove it with nvidia-smi mig -dci and -dgi")?;
    let destroying = started.elapsed();
    ensure!(
        !read()?.slices().contains(slice),
        "the driver still lists it after destroying it"
    );
    Ok(format!(
        "was made in {making:.0?}, read as {}, and destroyed in {destroying:.0?}",
        reading?
    ))
}
