//! Has the worker run one cell in one way, and decides how many calls it times.

use vramscope_judge::describe_exit;
use vramscope_launch::{Result, Worker};
use vramscope_protocol::{
    journal::Failure,
    worker::{Hardware, Reply, Request, Sample, Settled, Trial, TrialFailed},
};
use vramscope_report::Method;

use crate::statistics::{more_iterations, more_warmup};

pub enum Outcome {
    Measured(Settled, Vec<Sample>),
    Failed(TrialFailed),
}

pub fn hardware(worker: &mut Worker) -> Result<Hardware> {
    worker.send(&Request::DescribeHardware)?;
    match worker.receive()? {
        Reply::Hardware(hardware) => worker.receive().map(|_done| hardware),
        Reply::Done { exit_code, .. } => {
            Err(worker
                .internal_error(&format!("the device could not be read, and {}", describe_exit(exit_code))))
        }
        other => Err(worker.unexpected(&other)),
    }
}

pub fn run(trial: Trial, method: &Method, worker: &mut Worker) -> Result<Outcome> {
    let (mut settled, mut failed) = (None, None);
    let (mut warmup, mut timed, mut is_warm) = (Vec::new(), Vec::new(), false);
    worker.send(&Request::Trial(trial))?;
    let exit_code = loop {
        match worker.receive()? {
            Reply::Done { exit_code, .. } => break exit_code,
            Reply::TrialFailed(mut why) => {
                if why.failure.is_internal {
                    why.failure.message = worker.internal_error(&why.failure.message).to_string();
                }
                failed = Some(why);
                continue;
            }
            Reply::Settled(figures) => settled = Some(figures),
            Reply::Timed { samples } if is_warm => timed.extend(samples),
            Reply::Timed { samples } => warmup.extend(samples),
            other => return Err(worker.unexpected(&other)),
        }
        is_warm = is_warm || more_warmup(method, &warmup) == 0;
        let calls = if is_warm { more_iterations(method, &timed) } else { more_warmup(method, &warmup) };
        worker.send(&Request::Time { calls })?;
    };
    Ok(match (settled, failed) {
        (_, Some(failed)) => Outcome::Failed(failed),
        (Some(settled), None) if exit_code == 0 => Outcome::Measured(settled, timed),
        (_, None) => {
            let hint =
                if exit_code == 128 + libc::SIGKILL { ", as happens when the RAM runs out" } else { "" };
            let failure = Failure { message: describe_exit(exit_code) + hint, ..Failure::default() };
            Outcome::Failed(TrialFailed { failure, allocations: Vec::new() })
        }
    })
}
