//! NVML's C interface. Pointers are taken as `Option<&mut T>`, which has the same ABI.

use std::ffi::{CStr, c_char, c_uint};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::store;
use crate::world::{Card, Fault, Refusal, World};

static SESSIONS: AtomicU32 = AtomicU32::new(0);

/// The card that an argument stands for, going by its name.
macro_rules! card_of {
    (device = $handle:ident) => {
        Some($handle.card_index())
    };
    (handle = $handle:ident) => {
        Some($handle.card_index())
    };
    ($other:ident = $value:ident) => {
        None
    };
}

/// Exports functions whose bodies see the world and return `Result<(), Refusal>`.
macro_rules! export {
    ($(fn $name:ident($world:pat $(, $arg:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> std::ffi::c_uint {
            $(crate::nvml::hang(stringify!($name), card_of!($arg = $arg));)*
            crate::nvml::call(stringify!($name), |$world| $body)
        }
    )*};
}

mod caller;
mod devices;
mod events;
mod instances;

/// Blocks for as long as this function hangs on the card, with no lock held.
fn hang(name: &str, card: Option<usize>) {
    let Some(card) = card else { return };
    let hangs = |world: &World| {
        let prefix = world
            .cards
            .get(card)
            .and_then(|card| card.hangs_in.as_ref());
        prefix.is_some_and(|prefix| name.starts_with(prefix))
    };
    loop {
        let seen = store::last_seen(store::RECENT)
            .as_ref()
            .map(|seen| hangs(&seen.world));
        if !seen.unwrap_or_else(|| store::transact(|world| hangs(world)).unwrap_or(false)) {
            return;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn call(name: &str, body: impl FnOnce(&mut World) -> Result<(), Refusal>) -> c_uint {
    if name != "nvmlInit_v2" && SESSIONS.load(Ordering::SeqCst) == 0 {
        return Refusal::Uninitialized as c_uint;
    }
    if !caller::may_call(name) {
        return Refusal::NoPermission as c_uint;
    }
    let code =
        |result: Result<(), Refusal>| result.map_or_else(|refusal| refusal as c_uint, |()| 0);
    let only_asks = |world: &World| {
        (name.contains("Get") || name == "nvmlEventSetWait_v2") && !world.faults.contains_key(name)
    };
    let trusted_for = if name.contains("ComputeRunning") {
        Duration::ZERO
    } else {
        store::RECENT
    };
    if let Some(seen) = store::last_seen(trusted_for)
        .as_mut()
        .filter(|seen| only_asks(&seen.world))
    {
        return code(body(&mut seen.world));
    }
    let Ok(fault) = store::transact(|world| take_fault(world, name)) else {
        return Refusal::DriverNotLoaded as c_uint;
    };
    std::thread::sleep(Duration::from_millis(fault.delay_ms));
    fault
        .code
        .unwrap_or_else(|| code(store::transact(body).unwrap_or(Err(Refusal::DriverNotLoaded))))
}

fn take_fault(world: &mut World, name: &str) -> Fault {
    match world.faults.get_mut(name) {
        Some(fault) if fault.times != Some(0) => {
            fault.times = fault.times.map(|times| times - 1);
            fault.clone()
        }
        _ => Fault::default(),
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Card = 1,
    MigDevice,
    GpuInstance,
    ComputeInstance,
}

/// A kind, a card and a GPU instance's ID. As on hardware, a stale handle can come to mean a later slice.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(usize);

impl Handle {
    fn new(kind: Kind, card: usize, instance: u32) -> Self {
        Self((kind as usize) << 16 | card << 8 | instance as usize)
    }

    fn is(self, kind: Kind) -> bool {
        self.0 >> 16 == kind as usize
    }

    fn card_index(self) -> usize {
        self.0 >> 8 & 0xff
    }

    fn instance_id(self) -> u32 {
        (self.0 & 0xff) as u32
    }

    /// The handle of another kind for the same card and instance.
    fn sibling(self, kind: Kind) -> Self {
        match kind {
            Kind::Card => Self::new(kind, self.card_index(), 0),
            _ => Self::new(kind, self.card_index(), self.instance_id()),
        }
    }

    fn card(self, kind: Kind, world: &mut World) -> Result<&mut Card, Refusal> {
        let card = world.cards.get_mut(self.card_index());
        match card.filter(|_| self.is(kind)) {
            None => Err(Refusal::InvalidArgument),
            Some(card) if card.lost => Err(Refusal::GpuIsLost),
            Some(card) => Ok(card),
        }
    }

    /// For calls that take a card or a MIG device.
    fn device(self, world: &mut World) -> Result<(&Card, Option<u32>), Refusal> {
        if self.is(Kind::Card) {
            return Ok((self.card(Kind::Card, world)?, None));
        }
        let card = self.card(Kind::MigDevice, world)?;
        card.compute(self.instance_id())?;
        Ok((card, Some(self.instance_id())))
    }
}

fn put<T>(target: Option<&mut T>, value: T) -> Result<(), Refusal> {
    *target.ok_or(Refusal::InvalidArgument)? = value;
    Ok(())
}

/// Fills a buffer whose size the caller does not state.
fn put_all<T: Copy>(buffer: *mut T, values: &[T]) -> Result<(), Refusal> {
    if buffer.is_null() {
        return Err(Refusal::InvalidArgument);
    }
    // SAFETY: NVML's contract has the caller provide room for all the values.
    unsafe { buffer.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    Ok(())
}

fn put_text(buffer: *mut c_char, length: c_uint, text: &str) -> Result<(), Refusal> {
    if text.len() >= length as usize {
        return Err(Refusal::InsufficientSize);
    }
    put_all(buffer.cast(), format!("{text}\0").as_bytes())
}

fn check_version<T>(given: c_uint, version: c_uint) -> Result<(), Refusal> {
    let expected = size_of::<T>() as c_uint | version << 24;
    (given == expected)
        .then_some(())
        .ok_or(Refusal::VersionMismatch)
}

export! {
    fn nvmlInit_v2(_) {
        SESSIONS.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    fn nvmlShutdown(_) {
        SESSIONS.fetch_sub(1, Ordering::SeqCst);
        Ok(())
    }

    fn nvmlSystemGetDriverVersion(world, buffer: *mut c_char, length: c_uint) {
        put_text(buffer, length, &world.driver)
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInitWithFlags(_flags: c_uint) -> c_uint {
    nvmlInit_v2()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(_code: c_uint) -> *const c_char {
    const TEXT: &CStr = c"refused by the simulated driver";
    TEXT.as_ptr()
}
