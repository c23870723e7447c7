//! Checks that this machine is set up.

use std::path::Path;

use serde::{Deserialize, Serialize};
use vramscope_gpus::{CARDS, VirtualGpu};
use vramscope_record::Isolation;
use vramscope_report::Guard;

use crate::{error::Result, guard, interrupts::Interrupts, stage::Stage, worker::Worker};

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    /// What was found, or else the cause and the fix.
    pub detail: String,
}

impl Check {
    fn new(name: &str, outcome: Result<String>) -> Self {
        Self {
            name: name.into(),
            ok: outcome.is_ok(),
            detail: outcome.unwrap_or_else(|error| error.to_string()),
        }
    }
}

pub fn check_setup(python: &Path) -> Result<Vec<Check>> {
    let card = &CARDS[0];
    let stage = Stage::new(Some(VirtualGpu { card, capacity: card.capacity, count: 1 }))?;
    let platform = format!("{}, for Linux on {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let mut checks = vec![Check::new("vramscope", Ok(platform))];

    let (mut interrupts, mut worker) =
        (Interrupts::catch()?, Worker::start(python, "doctor", &stage, Guard::None)?);
    while let Some(check) = worker.try_receive(&mut interrupts)? {
        checks.push(check);
    }
    if checks.last().is_none_or(|check| check.name != "transformers") {
        let name = if checks.len() == 1 { "Python" } else { "torch" };
        checks.push(Check::new(name, Err(worker.cause_of_death())));
    }

    let guard = guard::choose(None).map(|guard| match guard {
        Guard::Overlay => "overlay: a dry run's writes succeed, and are thrown away".into(),
        _ => "landlock: a dry run can make files in the working directory, and overwriting fails".into(),
    });
    checks.push(Check::new("file guard", guard));
    let offline = guard::isolation().map(|isolation| match isolation {
        Isolation::Namespace => "a network namespace: the kernel cuts the network".into(),
        Isolation::Hooks => "no network namespace: only calls through the C library are stopped".into(),
    });
    checks.push(Check::new("--offline", offline));
    Ok(checks)
}
