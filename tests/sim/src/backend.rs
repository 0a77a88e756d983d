//! A JAX backend on the simulated driver, for the stand-in job and, through C, for the stand-in Python package.

use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};

use crate::jax::{Options, Pool};
use crate::world::{Device, MIB, Process, World};
use crate::{kernel, store};

pub struct Backend {
    pub pool: Pool,
    device: Device,
    token: u32,
}

impl Backend {
    /// Where JAX would fall back to the CPU, this says so as JAX does.
    pub fn start() -> Option<Self> {
        let start = || {
            let options =
                Options::from_env(|name| std::env::var(name).ok()).map_err(|text| anyhow!(text))?;
            let (device, token, total) = store::transact(create_context)??;
            println!("running on a GPU of {} MiB with {options:?}", total / MIB);
            anyhow::Ok(Self {
                pool: Pool::new(&options, total),
                device,
                token,
            })
        };
        start()
            .inspect_err(|error| {
                println!("Jax plugin configuration error: {error}\nrunning on the CPU")
            })
            .ok()
    }

    /// False means out of memory.
    pub fn allocate(&mut self, bytes: u64) -> bool {
        let driver = |bytes| {
            store::transact(|world| take(world, self.device, self.token, bytes)).unwrap_or(false)
        };
        self.pool.allocate(bytes, driver)
    }
}

/// The container runtime decides which devices can be opened, and CUDA filters those.
fn visible_device(world: &World) -> Option<Device> {
    let granted = std::env::var("NVIDIA_VISIBLE_DEVICES").ok()?;
    let granted: Vec<String> = match granted.as_str() {
        "void" => kernel::reachable(world),
        uuids => uuids.split(',').map(String::from).collect(),
    };
    let filter = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_else(|_| "0".into());
    let first = filter.split(',').next()?;
    let uuid = match first.parse::<usize>() {
        Ok(index) => granted.get(index)?,
        Err(_) => granted.iter().find(|uuid| **uuid == first)?,
    };
    let device = world.device_by_uuid(uuid)?;
    (device.instance.is_some() || !world.cards[device.card].mig).then_some(device)
}

fn take(world: &mut World, device: Device, token: u32, bytes: u64) -> bool {
    let card = &mut world.cards[device.card];
    let total = card.usable_bytes(device.instance).unwrap_or(0);
    let fits = card.used_bytes(device.instance) + bytes <= total;
    let own = card.processes.iter_mut().find(|p| p.token == token);
    let is_taken = own.filter(|_| fits).map(|p| p.bytes += bytes).is_some();
    if card.model().is_numa_node() && !card.mig {
        card.kept_bytes = card.kept_bytes.max(card.used_bytes(None));
    }
    is_taken
}

/// Returns the device, this process's token on it, and its size.
fn create_context(world: &mut World) -> Result<(Device, u32, u64)> {
    let device = visible_device(world).context("CUDA_ERROR_NO_DEVICE")?;
    let token = world.next_token;
    world.next_token += 1;
    store::claim(token)?;
    let card = &mut world.cards[device.card];
    let total = card.usable_bytes(device.instance).unwrap_or(0);
    let context = card.context_bytes(device.instance);
    card.processes.push(Process {
        token,
        instance: device.instance,
        bytes: 0,
        pid: 0,
    });
    let created = take(world, device, token, context).then_some((device, token, total));
    created.context("CUDA_ERROR_OUT_OF_MEMORY")
}

static BACKEND: Mutex<Option<Backend>> = Mutex::new(None);

#[unsafe(no_mangle)]
extern "C" fn sim_backend_start() -> bool {
    let mut backend = BACKEND.lock().unwrap();
    *backend = Backend::start();
    backend.is_some()
}

/// The pool's size afterwards, or zero when out of memory.
#[unsafe(no_mangle)]
extern "C" fn sim_backend_allocate(bytes: u64) -> u64 {
    let mut backend = BACKEND.lock().unwrap();
    backend
        .as_mut()
        .and_then(|backend| backend.allocate(bytes).then(|| backend.pool.size()))
        .unwrap_or(0)
}
