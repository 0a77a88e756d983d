//! Stands in for a JAX program: it takes memory from the simulated driver as JAX would.

use std::process::ExitCode;
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread::sleep;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use nvidia_ml::backend::Backend;
use nvidia_ml::store;
use nvidia_ml::world::MIB;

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
    /// Makes it a server: in place of ending, it takes this much more for a request, and stays up
    #[arg(long)]
    request_mib: Option<u64>,
    /// What it does when its memory does not fit
    #[arg(long, value_enum, default_value_t = OnOom::Fail)]
    on_oom: OnOom,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnOom {
    /// Prints JAX's error, and exits with 1
    Fail,
    /// Prints nothing of memory, and exits with 1
    FailSilently,
    /// Prints JAX's error and a long traceback, and goes on as if all were well
    CarryOn,
}

static SIGTERM_CODE: AtomicI32 = AtomicI32::new(0);

extern "C" fn on_sigterm(_: i32) {
    // SAFETY: `_exit` may be called from a signal handler.
    unsafe { libc::_exit(SIGTERM_CODE.load(Ordering::Relaxed)) }
}

fn main() -> ExitCode {
    let job = Job::parse();
    SIGTERM_CODE.store(job.exit_code_on_sigterm.into(), Ordering::Relaxed);
    // SAFETY: the handler only exits.
    unsafe { libc::signal(libc::SIGTERM, on_sigterm as *const () as libc::sighandler_t) };

    let mut backend = Backend::start();
    let small = std::iter::repeat_n(16, job.weights_mib.div_ceil(16) as usize);
    if !allocate(&mut backend, small.chain([job.activations_mib]), job.on_oom) {
        return ExitCode::FAILURE;
    }
    sleep(Duration::from_secs(job.seconds));
    let pod = std::env::var("HOSTNAME").unwrap_or_default();
    while store::transact(|world| world.hold && !world.released.contains(&pod)).unwrap_or(false) {
        sleep(Duration::from_millis(200));
    }
    if let Some(mib) = job.request_mib {
        if !allocate(&mut backend, [mib].into_iter(), job.on_oom) {
            return ExitCode::FAILURE;
        }
        sleep(Duration::from_hours(24));
    }
    job.exit_code.into()
}

/// Returns whether the program goes on.
fn allocate(
    backend: &mut Option<Backend>,
    buffers_mib: impl Iterator<Item = u64>,
    on_oom: OnOom,
) -> bool {
    let Some(backend) = backend else {
        return true;
    };
    let mut buffers = buffers_mib.map(|mib| mib * MIB);
    let Some(bytes) = buffers.find(|bytes| !backend.allocate(*bytes)) else {
        println!("pool: {} MiB", backend.pool.size() / MIB);
        return true;
    };
    // JAX retries for a while before it gives up.
    sleep(Duration::from_secs(1));
    if on_oom != OnOom::FailSilently {
        eprintln!(
            "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: \
             Out of memory while trying to allocate {bytes} bytes."
        );
    }
    if on_oom == OnOom::CarryOn {
        for line in 0..200 {
            eprintln!("  File \"/app/model.py\", line {line}, in forward");
        }
    }
    on_oom == OnOom::CarryOn
}
