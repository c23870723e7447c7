//! Checks that this machine is set up.

use std::path::Path;

use vramscope_gpus::{CARDS, VirtualGpu};
use vramscope_protocol::worker::{Check, Reply, Role};
use vramscope_report::Guard;

use crate::{error::Result, guard, scratch::Scratch, worker::Worker};

fn check(name: &str, outcome: Result<String>) -> Check {
    Check {
        name: name.into(),
        ok: outcome.is_ok(),
        detail: outcome.unwrap_or_else(|error| error.to_string()),
    }
}

pub fn check_setup(python: &Path) -> Result<Vec<Check>> {
    let card = &CARDS[0];
    let scratch = Scratch::new(Some(VirtualGpu::new(card, card.capacity)))?;
    let platform = format!("{}, for Linux on {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let mut checks = vec![check("vramscope", Ok(platform))];

    // It imports each library that has an adapter, and some write files as they are imported.
    let guard = guard::choose(None);
    let mut worker = Worker::start(python, Role::Doctor, scratch, *guard.as_ref().unwrap_or(&Guard::None))?;
    while let Some(Reply::Check(check)) = worker.try_receive()? {
        checks.push(check);
    }
    if checks.last().is_none_or(|check| check.name != "adapters") {
        let name = match checks.last().map(|check| check.name.as_str()) {
            Some("vramscope") => "Python",
            Some("transformers") => "adapters",
            _ => "torch",
        };
        checks.push(check(name, Err(worker.cause_of_death())));
    }

    let guard = guard.map(|guard| match guard {
        Guard::Overlay => "overlay: a dry run's writes succeed, and are thrown away".into(),
        _ => "landlock: a dry run can make files in the working directory, and overwriting fails".into(),
    });
    checks.push(check("file guard", guard));
    let network = guard::check_network(&Default::default());
    checks
        .push(check("network", network.map(|()| "closed: a dry run can download, and sends nothing".into())));
    Ok(checks)
}
