//! Sets up a node's simulated driver, shows its state, and makes it misbehave.

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;
use nvidia_ml::store;
use nvidia_ml::world::{Card, Event, Fault, World};

#[derive(Parser)]
enum Command {
    /// Install cards, such as a100-80gb:mig,t4
    Init {
        /// Makes this machine's UUIDs differ from others'
        machine: String,
        #[arg(value_delimiter = ',')]
        cards: Vec<String>,
        /// The driver's version, which decides what it answers
        #[arg(long, default_value = "580.0-simulated")]
        driver: String,
    },
    /// Print cards, slices and processes as JSON
    Show,
    /// Make a slice as another tool would
    Carve {
        card: usize,
        profile: String,
        start: u32,
        /// The NVML constant of its compute instance; without one the slice is half-made
        #[arg(long)]
        compute: Option<u32>,
    },
    /// Make an NVML function slow, or fail; with no options, mend it
    Fault {
        function: String,
        #[arg(long, default_value_t = 0)]
        delay_ms: u64,
        /// The NVML return code to fail with
        #[arg(long)]
        code: Option<u32>,
        /// How many calls to spoil [default: all]
        #[arg(long)]
        times: Option<u32>,
    },
    /// Announce a double-bit ECC error, whose row then waits for a reset, or an XID
    Event {
        card: usize,
        #[arg(long)]
        xid: Option<u64>,
        /// The first slot of the slice that it names
        #[arg(long)]
        start: Option<u32>,
    },
    /// Have a card fall off the bus, with no XID
    Lose {
        card: usize,
    },
    /// Block the calls on one card until `unhang`
    Hang {
        card: usize,
        /// Only those of this function
        #[arg(long, default_value = "")]
        only: String,
    },
    Unhang {
        card: usize,
    },
    /// Reset the cards: their slices are gone, bad rows are replaced, and lost cards come back
    Reset,
    /// Keep stand-in jobs running until `release`
    Hold,
    /// Let the jobs of these pods finish, or else all jobs
    Release {
        pods: Vec<String>,
    },
}

fn card(machine: &str, index: usize, text: &str) -> Result<Card> {
    let key = text.strip_suffix(":mig").unwrap_or(text);
    let mut card = Card::new(key, (machine, index)).with_context(|| format!("no card {key}"))?;
    if key != text && card.set_mig(true).is_err() {
        bail!("{key} has no MIG");
    }
    Ok(card)
}

fn change_card(index: usize, change: impl FnOnce(&mut Card)) -> Result<()> {
    store::transact(|world| world.cards.get_mut(index).map(change))?.context("no such card")
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Init {
            machine,
            cards,
            driver,
        } => {
            let cards = cards
                .iter()
                .enumerate()
                .map(|(index, text)| card(&machine, index, text));
            let cards = cards.collect::<Result<_>>()?;
            store::create(&World {
                driver,
                cards,
                ..World::default()
            })?;
        }
        Command::Show => println!("{}", store::transact(|w| serde_json::to_string_pretty(w))??),
        Command::Carve {
            card,
            profile,
            start,
            compute,
        } => store::transact(|world| {
            let card = world.cards.get_mut(card).context("no such card")?;
            card.profile_id(&profile)
                .and_then(|profile| card.create_instance(profile, start))
                .and_then(|id| compute.map_or(Ok(()), |constant| card.create_compute(id, constant)))
                .map_err(|refusal| anyhow!("refused: {refusal:?}"))
        })??,
        Command::Fault {
            function,
            delay_ms,
            code,
            times,
        } => {
            let fault = Fault {
                delay_ms,
                code,
                times,
            };
            store::transact(|world| world.faults.insert(function, fault))?;
        }
        Command::Event {
            card: index,
            xid,
            start,
        } => store::transact(|world| {
            let card = world.cards.get_mut(index).context("no such card")?;
            let at = |start| {
                card.instances
                    .iter()
                    .find(|instance| instance.start == start)
                    .context("no such slice")
            };
            let instance = start.map(at).transpose()?.map(|instance| instance.id);
            card.remap_pending |= xid.is_none();
            world.events.push(Event {
                card: index,
                instance,
                xid,
            });
            anyhow::Ok(())
        })??,
        Command::Lose { card } => change_card(card, |card| card.lost = true)?,
        Command::Hang { card, only } => change_card(card, |card| card.hangs_in = Some(only))?,
        Command::Unhang { card } => change_card(card, |card| card.hangs_in = None)?,
        Command::Reset => store::transact(|world| {
            ensure!(
                world.cards.iter().all(|card| card.processes.is_empty()),
                "a card is in use"
            );
            world.cards.iter_mut().for_each(Card::reset);
            Ok(())
        })??,
        Command::Hold => store::transact(|world| world.hold = true)?,
        Command::Release { pods } => store::transact(|world| {
            world.hold &= !pods.is_empty();
            world.released = pods;
        })?,
    }
    Ok(())
}
