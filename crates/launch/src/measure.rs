//! Describes the real card in this machine.
//!
//! CUDA says only how much of a card is in use, and not by whom. NVML does, but not in every container or on MIG.
//! So two processes run the same small model, one after the other, and the context is what the second one adds.

use std::path::Path;

use vramscope_gpus::{Card, Rates, VirtualGpu};
use vramscope_protocol::worker::{CardReading, Reply, Request, Role};
use vramscope_report::Bytes;

use crate::{
    error::{Error, Result},
    scratch::Scratch,
    worker::Worker,
};

/// Two contexts on an idle card differ by less than this.
const NOISE: Bytes = Bytes::mib(32);

pub struct Measured {
    pub card: Card,
    /// Reasons to trust its figures less.
    pub warnings: Vec<String>,
}

pub fn measure_card(python: &Path) -> Result<Measured> {
    let mut first = Worker::start_bare(python, Role::Card, Scratch::new(None)?)?;
    let mut second = Worker::start_bare(python, Role::Card, Scratch::new(None)?)?;
    let alone = read(&mut first)?;
    let (context, warning) = match read(&mut second) {
        Ok(together) => context(&alone, &together),
        // In exclusive mode a card takes only one process.
        Err(Error::Setup(why)) => {
            let warning = format!(
                "The context includes whatever other processes hold on the card, because a second process of \
                 vramscope's own failed: {why}"
            );
            (Some(alone.used.saturating_sub(alone.reserved)), Some(warning))
        }
        Err(error) => return Err(error),
    };
    second.close()?;
    let (rates, no_rates) = match read_rates(&mut first) {
        Ok(rates) => (Some(rates), None),
        Err(Error::Setup(why)) => {
            (None, Some(format!("Its rates could not be read, and are left out: {why}")))
        }
        Err(error) => return Err(error),
    };
    first.close()?;
    let shares_ram = "This card shares the host's RAM, so a program has less than its capacity. Lower `capacity` \
                      to what the system leaves free.";
    let warnings =
        warning.into_iter().chain(no_rates).chain(alone.is_integrated.then(|| shares_ram.into())).collect();
    Ok(Measured { card: Card { rates, ..describe(alone, context) }, warnings })
}

fn read(worker: &mut Worker) -> Result<CardReading> {
    worker.send(&Request::ReadCard)?;
    match worker.receive()? {
        Reply::CardReading(reading) => Ok(reading),
        other => Err(worker.unexpected(&other)),
    }
}

fn read_rates(worker: &mut Worker) -> Result<Rates> {
    worker.send(&Request::ReadRates)?;
    match worker.receive()? {
        Reply::CardRates { float32_tflops, half_tflops, bfloat16_tflops, memory_gb_per_s, host_gb_per_s } => {
            Ok(Rates { float32_tflops, half_tflops, bfloat16_tflops, memory_gb_per_s, host_gb_per_s })
        }
        other => Err(worker.unexpected(&other)),
    }
}

/// The context if the readings give one, and any warning.
fn context(alone: &CardReading, together: &CardReading) -> (Option<Bytes>, Option<String>) {
    let with_others = alone.used.saturating_sub(alone.reserved);
    let context = together.used.saturating_sub(alone.used + together.reserved);
    if context < NOISE || context > with_others + NOISE {
        let warning = "The context could not be read, so it is left to be estimated. Other processes may have taken \
                     or freed memory meanwhile: measure again when the card is idle.";
        return (None, Some(warning.into()));
    }
    let others = with_others.saturating_sub(context);
    let warning = format!(
        "Something else holds {others} of the card. That is not taken off the capacity, and the context is right \
         only if it held steady."
    );
    (Some(context), (others > NOISE).then_some(warning))
}

fn describe(reading: CardReading, context: Option<Bytes>) -> Card {
    let words = reading.name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    let place = if VirtualGpu::from_env().is_some() { "the virtual GPU" } else { "the card" };
    let card = Card {
        id: Vec::from_iter(words).join("-").to_lowercase(),
        name: reading.name,
        capability: reading.capability,
        multiprocessors: reading.multiprocessors,
        capacity: reading.capacity,
        context_reading: context,
        l2: reading.l2,
        memory_clock_mhz: reading.memory_clock_mhz,
        memory_bus_bits: reading.memory_bus_bits,
        source: format!("vramscope gpus --measure, on {place}, with torch {}.", reading.torch),
        ..Card::default()
    };
    Card { nvlink: card.likely_has_nvlink(), ..card }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn context_from(used_alone: u64, used_together: u64) -> (Option<Bytes>, Option<String>) {
        let reading =
            |used| CardReading { used: Bytes::mib(used), reserved: Bytes::mib(20), ..Default::default() };
        context(&reading(used_alone), &reading(used_together))
    }

    #[test]
    fn the_context_is_what_the_second_process_adds() {
        assert_eq!(context_from(523, 1043), (Some(Bytes::mib(500)), None));
        let (context, warning) = context_from(820, 1340);
        assert_eq!(context, Some(Bytes::mib(500)));
        assert!(warning.unwrap().contains("300.0 MiB"));
    }

    #[test]
    fn readings_that_no_steady_card_gives_leave_the_context_out() {
        for (alone, together) in [(520, 520), (3000, 1040), (520, 3000)] {
            let (context, warning) = context_from(alone, together);
            assert!(context.is_none() && warning.is_some());
        }
    }
}
