//! Keeps the world in a folder that every process and container of a node shares.
//!
//! A GPU process holds a POSIX lock on the byte that its token names. The kernel then does what it does for
//! the real driver: it frees the memory of a process that dies, and translates PIDs between namespaces.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use crate::world::World;

pub const DEFAULT_FOLDER: &str = "/run/nvidia-sim";

/// How long the memory of a process that has died can go on showing.
pub const RECENT: Duration = Duration::from_millis(250);

static OWN_TOKEN: OnceLock<u32> = OnceLock::new();
static LAST_SEEN: Mutex<Option<Seen>> = Mutex::new(None);

pub struct Seen {
    pub world: World,
    at: Instant,
    /// A change to the world replaces the file, which unlinks this one.
    file: File,
}

fn path(name: &str) -> PathBuf {
    let folder = std::env::var_os("NVIDIA_SIM_DIR").unwrap_or_else(|| DEFAULT_FOLDER.into());
    PathBuf::from(folder).join(name)
}

pub fn create(world: &World) -> io::Result<()> {
    fs::set_permissions(path(""), Permissions::from_mode(0o777))?;
    for name in ["world.lock", "processes.lock"] {
        File::create(path(name))?.set_permissions(Permissions::from_mode(0o666))?;
    }
    crate::kernel::write_proc(&path("proc"))?;
    save(world)
}

fn save(world: &World) -> io::Result<()> {
    fs::write(path("world.new"), serde_json::to_vec(world)?)?;
    fs::rename(path("world.new"), path("world.json"))
}

/// Runs `change` on the world with every other process shut out, and saves what it changed.
pub fn transact<T>(change: impl FnOnce(&mut World) -> T) -> io::Result<T> {
    let lock = File::open(path("world.lock"))?;
    lock.lock()?;
    let mut world: World = serde_json::from_slice(&fs::read(path("world.json"))?)?;
    for card in &mut world.cards {
        for mut process in std::mem::take(&mut card.processes) {
            if let Some(pid) = holder(process.token)? {
                process.pid = pid;
                card.processes.push(process);
            }
        }
    }
    let before = world.clone();
    let result = change(&mut world);
    if world != before {
        save(&world)?;
    }
    *LAST_SEEN.lock().unwrap() = Some(Seen {
        world,
        at: Instant::now(),
        file: File::open(path("world.json"))?,
    });
    Ok(result)
}

/// The world as this process last saw it, if it is still so. A driver answers a question in microseconds, and
/// reading the file takes hundreds.
pub fn last_seen(trusted_for: Duration) -> MutexGuard<'static, Option<Seen>> {
    let mut seen = LAST_SEEN.lock().unwrap();
    seen.take_if(|seen| {
        !seen.file.metadata().is_ok_and(|file| file.nlink() > 0)
            || !seen.has_lost_no_process(trusted_for)
    });
    seen
}

impl Seen {
    fn has_lost_no_process(&mut self, trusted_for: Duration) -> bool {
        if self.at.elapsed() < trusted_for {
            return true;
        }
        self.at = Instant::now();
        let mut processes = self.world.cards.iter().flat_map(|card| &card.processes);
        processes.all(|process| holder(process.token).is_ok_and(|pid| pid == Some(process.pid)))
    }
}

/// Ties a token to the life of this process.
pub fn claim(token: u32) -> io::Result<()> {
    byte_lock(token, libc::F_SETLK)?;
    OWN_TOKEN.get_or_init(|| token);
    Ok(())
}

fn holder(token: u32) -> io::Result<Option<u32>> {
    if OWN_TOKEN.get() == Some(&token) {
        return Ok(Some(std::process::id()));
    }
    let lock = byte_lock(token, libc::F_GETLK)?;
    let held = i32::from(lock.l_type) != libc::F_UNLCK;
    Ok(held.then(|| lock.l_pid.try_into().unwrap_or(0)))
}

fn byte_lock(token: u32, command: i32) -> io::Result<libc::flock> {
    // Never closed: closing any descriptor of a file drops the process's locks on it.
    static FILE: OnceLock<io::Result<File>> = OnceLock::new();
    let open = || OpenOptions::new().write(true).open(path("processes.lock"));
    let file = FILE.get_or_init(open).as_ref().map_err(io::Error::kind)?;
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: token.into(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open and `lock` outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}
