//! Waits for a program and all that it starts, and ends them when waiting is of no more use.

use std::{
    fs,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use vramscope_judge::{Ending, Process, Stop};
use vramscope_monitor::host;
use vramscope_record::Record;
use vramscope_report::Bytes;

use crate::{
    Progress,
    child::{Child, TICK},
    error::Result,
    interrupts::Interrupts,
    scratch::{Scratch, read_records},
    tree::Tree,
};

/// How often the progress is read.
const SAMPLE: Duration = Duration::from_millis(200);
/// How often the processes are listed, unless they may have to be ended soon. It reads all of `/proc`.
const CENSUS: Duration = Duration::from_secs(1);
/// How long a dry run may lie idle once one of its processes has failed, and so may its GPU processes once
/// the command has ended.
const STALL: Duration = Duration::from_secs(10);
/// How long other processes may lie idle once the command has ended, and how long they have to reach the GPU.
const LINGER: Duration = Duration::from_secs(3);
const WARM_UP: Duration = Duration::from_secs(60);

/// The limits of a run that the user did not ask for.
#[derive(Clone, Copy, PartialEq)]
pub struct Allowance {
    pub until: Instant,
    /// The RAM of any one process.
    pub resident: Bytes,
}

pub struct Supervisor<'a> {
    pub scratch: &'a Scratch,
    /// The file in which the keeper says that the command itself has ended. It is empty if all its
    /// processes end with it.
    pub exit_file: PathBuf,
    /// Whether the program has the terminal, and so gets the chance to answer an interrupt.
    pub has_terminal: bool,
    pub allowance: Option<Allowance>,
}

/// The processes, and how long they have been idle.
struct Activity {
    tree: Tree,
    idle: Duration,
    /// Since the command itself ended.
    orphaned: Option<Duration>,
}

impl Supervisor<'_> {
    pub fn wait(
        &self,
        child: &mut Child,
        interrupts: &mut Interrupts,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Ending> {
        let (mut sampled, mut listed, mut ended) = (Instant::now(), Instant::now(), None);
        let (mut last_work, mut worked) = (Tree::default(), Instant::now());
        loop {
            if let Some(exit_code) = child.exit_code()? {
                log::info!("the program has ended, with status {exit_code}");
                return Ok(Ending { exit_code, stop: interrupts.any().then_some(Stop::Interrupt) });
            }
            if let Some(signal) = interrupts.poll() {
                child.tree().signal(signal);
            }
            if sampled.elapsed() > SAMPLE {
                ended = ended.or(fs::exists(&self.exit_file).unwrap_or(false).then(Instant::now));
                progress(self.progress());
                self.scratch.has_been_full();
                sampled = Instant::now();
            }
            let is_urgent = ended.is_some() || self.allowance.is_some() || interrupts.has_any();
            if listed.elapsed() > if is_urgent { SAMPLE } else { CENSUS } {
                let tree = child.tree();
                if tree.has_worked(&last_work, worked.elapsed()) {
                    (last_work, worked) = (tree.clone(), Instant::now());
                }
                let activity =
                    Activity { tree, idle: worked.elapsed(), orphaned: ended.map(|at| at.elapsed()) };
                if let Some(stop) = self.reason_to_end(&activity, interrupts.has_any())? {
                    log::info!("ending the program: {stop:?}");
                    // They get a moment to record that they were terminated.
                    activity.tree.signal(Signal::TERM);
                    thread::sleep(TICK);
                    return Ok(Ending { exit_code: child.end()?, stop: Some(stop) });
                }
                listed = Instant::now();
            }
            thread::sleep(TICK);
        }
    }

    fn reason_to_end(&self, activity: &Activity, is_interrupted: bool) -> Result<Option<Stop>> {
        let has_lingered = activity.orphaned.is_some_and(|time| time > LINGER);
        if is_interrupted && (!self.has_terminal || has_lingered) {
            return Ok(Some(Stop::Interrupt));
        }
        if let Some(Allowance { until, resident }) = self.allowance {
            if Instant::now() > until {
                return Ok(Some(Stop::Time));
            } else if activity.tree.0.values().any(|usage| usage.resident > resident)
                || host::is_short_of_ram()
            {
                return Ok(Some(Stop::HostMemory));
            }
        }
        let is_stalled = self.scratch.is_dry() && activity.idle > STALL;
        if !has_lingered && !is_stalled {
            return Ok(None);
        }

        let records = read_records(&self.scratch.records_folder())?;
        let is_alive = |record: &Record| activity.tree.0.contains_key(&record.pid);
        let on_gpu = || {
            records
                .iter()
                .map(|each| (Process::of(each), is_alive(each)))
                .filter(|(process, _)| process.used_gpu && !process.is_compile_worker)
        };
        let is_over = match activity.orphaned {
            Some(_) if on_gpu().any(|(_, is_alive)| is_alive) => is_stalled,
            Some(time) => activity.idle > LINGER || time > WARM_UP,
            None => on_gpu().any(|(process, is_alive)| process.has_left_others_waiting(is_alive)),
        };
        Ok(is_over
            .then(|| Stop::Idle(activity.tree.0.keys().filter_map(|pid| host::command(*pid)).collect())))
    }

    fn progress(&self) -> Progress {
        // A record that is still being made can be skipped: this is only the progress line.
        let summaries = vramscope_record::read_summaries(&self.scratch.records_folder()).unwrap_or_default();
        let devices =
            summaries.iter().flat_map(|summary| &summary.devices).filter(|counts| counts.allocations > 0);
        devices.max_by_key(|counts| counts.peak_allocated).map_or(Progress::Starting, |counts| {
            Progress::Running {
                steps: summaries.iter().map(|summary| summary.steps).max().unwrap_or(0),
                allocated: Bytes(counts.allocated),
                peak_allocated: Bytes(counts.peak_allocated),
                peak_reserved: Bytes(counts.peak_reserved),
            }
        })
    }
}
