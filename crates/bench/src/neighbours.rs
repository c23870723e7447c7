//! Whether other processes are on the card. This is asked between trials, when `bench` has no context there.

use std::{thread, time::Duration};

use vramscope_monitor::{Driver, Error};
use vramscope_report::{Bytes, Caveat, CaveatKind};

/// An idle card or MIG instance shows some tens of MiB in use. The smallest CUDA context is larger than this.
const IDLE: Bytes = Bytes::mib(100);
/// The driver may take a moment to free the memory of a trial that has just ended.
const SETTLING: Duration = Duration::from_millis(250);

pub fn warning(driver: Option<&Driver>, uuid: &str) -> Option<Caveat> {
    let look = || describe(driver.ok_or(Error::NoDriver)?, uuid);
    let found = match look() {
        Ok(Some(_)) => {
            thread::sleep(SETTLING);
            look()
        }
        found => found,
    };
    let message = match found {
        Ok(others) => format!("{} They can slow it, and crowd it.", others?),
        Err(_) => "NVML could not say whether other processes were on the card.".into(),
    };
    Some(Caveat::new(CaveatKind::OtherProcesses, message))
}

fn describe(driver: &Driver, uuid: &str) -> Result<Option<String>, Error> {
    // A container's list may leave out the processes of other containers. The card's used memory never does.
    let unlisted = driver.unlisted_memory(uuid).map(|held| Some(held).filter(|held| *held > IDLE));
    let listed = driver.compute_processes(uuid).unwrap_or_default();
    // So a list can show that the card is shared, but only the memory can show that it is not.
    let unlisted = if listed.is_empty() { unlisted? } else { unlisted.unwrap_or_default() };
    let known =
        listed.iter().filter_map(|process| process.used).sum::<Bytes>() + unlisted.unwrap_or_default();
    Ok(match (listed.is_empty(), known) {
        (true, Bytes::ZERO) => None,
        (false, Bytes::ZERO) => Some("Other processes were on the card.".into()),
        (false, held) => Some(format!("Other processes were on the card, holding {held}.")),
        (true, held) => Some(format!(
            "Other processes were on the card, holding {held}. NVML does not list them, as when they are in \
             another container."
        )),
    })
}
