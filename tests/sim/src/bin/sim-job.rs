//! Stands in for a JAX program: it takes memory from the simulated driver as JAX would.

use std::process::ExitCode;
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use nvidia_ml::jax::{Options, Pool};
use nvidia_ml::store;
use nvidia_ml::world::{Device, MIB, Process, World};

#[derive(Parser)]
struct Job {
    /// Live data in many small buffers
    #[arg(long, default_value_t = 1280)]
    weights_mib: u64,
    /// Live data in one large buffer
    #[arg(long, default_value_t = 3900)]
    activations_mib: u64,
    #[arg(long, default_value_t = 2)]
    seconds: u64,
    #[arg(long, default_value_t = 0)]
    exit_code: u8,
    #[arg(long, default_value_t = 143)]
    exit_code_on_sigterm: u8,
}

static SIGTERM_CODE: AtomicI32 = AtomicI32::new(0);

extern "C" fn on_sigterm(_: i32) {
    // SAFETY: `_exit` may be called from a signal handler.
    unsafe { libc::_exit(SIGTERM_CODE.load(Ordering::Relaxed)) }
}

/// The container runtime decides which devices can be opened, and CUDA filters those.
fn visible_device(world: &World) -> Option<Device> {
    let granted = std::env::var("NVIDIA_VISIBLE_DEVICES").ok()?;
    let granted: Vec<&str> = granted.split(',').collect();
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
    let total = card.total_bytes(device.instance).unwrap_or(0);
    let fits = card.used_bytes(device.instance) + bytes <= total;
    let own = card.processes.iter_mut().find(|p| p.token == token);
    own.filter(|_| fits).map(|p| p.bytes += bytes).is_some()
}

/// Returns the device, this process's token on it, and its size.
fn create_context(world: &mut World) -> Result<(Device, u32, u64)> {
    let device = visible_device(world).context("CUDA_ERROR_NO_DEVICE")?;
    let token = world.next_token;
    world.next_token += 1;
    store::claim(token)?;
    let card = &mut world.cards[device.card];
    let total = card.total_bytes(device.instance).unwrap_or(0);
    let context = card.context_bytes(device.instance);
    card.processes.push(Process { token, instance: device.instance, bytes: 0, pid: 0 });
    let created = take(world, device, token, context).then_some((device, token, total));
    created.context("CUDA_ERROR_OUT_OF_MEMORY")
}

fn start_backend() -> Result<(Options, (Device, u32, u64))> {
    let options = Options::from_env(|name| std::env::var(name).ok());
    Ok((options.map_err(|text| anyhow!(text))?, store::transact(create_context)??))
}

fn main() -> ExitCode {
    let job = Job::parse();
    SIGTERM_CODE.store(job.exit_code_on_sigterm.into(), Ordering::Relaxed);
    // SAFETY: the handler only exits.
    unsafe { libc::signal(libc::SIGTERM, on_sigterm as *const () as libc::sighandler_t) };

    match start_backend() {
        Err(error) => println!("Jax plugin configuration error: {error}\nrunning on the CPU"),
        Ok((options, (device, token, total))) => {
            println!("running on a GPU of {} MiB with {options:?}", total / MIB);
            let mut pool = Pool::new(&options, total);
            let driver = |bytes| store::transact(|w| take(w, device, token, bytes)).unwrap_or(false);
            let small = std::iter::repeat_n(16, job.weights_mib.div_ceil(16) as usize);
            for bytes in small.chain([job.activations_mib]).map(|mib| mib * MIB) {
                if !pool.allocate(bytes, driver) {
                    // JAX retries for a while before it gives up.
                    sleep(Duration::from_secs(1));
                    eprintln!(
                        "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: \
                         Out of memory while trying to allocate {bytes} bytes."
                    );
                    return ExitCode::FAILURE;
                }
            }
            println!("pool: {} MiB", pool.size() / MIB);
        }
    }
    sleep(Duration::from_secs(job.seconds));
    while store::transact(|world| world.hold).unwrap_or(false) {
        sleep(Duration::from_millis(200));
    }
    job.exit_code.into()
}
