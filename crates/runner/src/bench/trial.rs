//! Speaks with the worker about one way of running one cell.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vramscope_report::{Bytes, Method, Oom};

use super::statistics::{Sample, more_iterations, more_warmup};
use crate::{assemble::describe_exit, error::Result, interrupts::Interrupts, worker::Worker};

#[derive(Clone, Copy, Serialize)]
pub struct Trial {
    pub batch: u64,
    pub length: Option<u64>,
    pub graph: bool,
}

#[derive(Deserialize)]
pub struct Hardware {
    pub card: Option<RealCard>,
    pub threads: u32,
    pub versions: BTreeMap<String, String>,
    pub settings: Option<String>,
}

#[derive(Deserialize)]
pub struct RealCard {
    pub index: u32,
    pub name: String,
    pub uuid: String,
    pub capability: (u8, u8),
    pub capacity: Bytes,
    pub count: u32,
}

/// The memory once the work has reached its peaks. The allocator's figures are for CUDA alone.
#[derive(Deserialize)]
pub struct Settled {
    /// The tokens in each sequence of the input, with those of an image.
    pub fed: Option<u64>,
    pub loaded: Bytes,
    pub peak_allocated: Option<Bytes>,
    pub peak_reserved: Option<Bytes>,
    pub cache_freed: bool,
    pub peak_resident: Bytes,
}

#[derive(Deserialize)]
pub struct Failure {
    pub message: String,
    pub out_of_memory: bool,
    pub ooms: Vec<Oom>,
}

#[derive(Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
enum Reply {
    Hardware(Hardware),
    Settled(Settled),
    Timed { samples: Vec<Sample> },
    Failed(Failure),
    Done { exit_code: i32 },
}

pub type Outcome = std::result::Result<(Settled, Vec<Sample>), Failure>;

pub fn hardware(worker: &mut Worker, interrupts: &mut Interrupts) -> Result<Hardware> {
    worker.send(&serde_json::json!({}))?;
    let Reply::Hardware(hardware) = worker.receive(interrupts)? else { return Err(worker.cause_of_death()) };
    worker.receive::<Reply>(interrupts)?;
    Ok(hardware)
}

impl Trial {
    pub fn run(self, method: &Method, worker: &mut Worker, interrupts: &mut Interrupts) -> Result<Outcome> {
        let (mut settled, mut failure) = (None, None);
        let (mut warmup, mut timed, mut is_warm) = (Vec::new(), Vec::new(), false);
        worker.send(&self)?;
        let exit_code = loop {
            match worker.receive(interrupts)? {
                Reply::Done { exit_code } => break exit_code,
                Reply::Failed(why) => {
                    failure = Some(why);
                    continue;
                }
                Reply::Hardware(_) => continue,
                Reply::Settled(figures) => settled = Some(figures),
                Reply::Timed { samples } if is_warm => timed.extend(samples),
                Reply::Timed { samples } => warmup.extend(samples),
            }
            is_warm = is_warm || more_warmup(method, &warmup) == 0;
            worker.send(&if is_warm {
                more_iterations(method, &timed)
            } else {
                more_warmup(method, &warmup)
            })?;
        };
        Ok(match (settled, failure) {
            (Some(settled), None) if exit_code == 0 => Ok((settled, timed)),
            (_, Some(failure)) => Err(failure),
            (_, None) => {
                let hint =
                    if exit_code == 128 + libc::SIGKILL { ", as happens when the RAM runs out" } else { "" };
                Err(Failure {
                    message: describe_exit(exit_code) + hint,
                    out_of_memory: false,
                    ooms: Vec::new(),
                })
            }
        })
    }
}
