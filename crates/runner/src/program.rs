//! Runs the user's own program.

use std::{
    collections::VecDeque,
    ffi::OsString,
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use vramscope_gpus::VirtualGpu;
use vramscope_monitor::host;
use vramscope_record::{BOUNDLESS_VARIABLE, WORLD_VARIABLE};
use vramscope_report::{Bytes, Caveat, CaveatKind, Guard, Report, Run, Verdict};

use crate::{
    Progress,
    assemble::{Cut, Ending, Findings, add_need, lone_rank},
    child::Child,
    error::{Error, Result},
    guard::{self, Guarded},
    interrupts::Interrupts,
    keeper, python,
    search::{self, Attempt, Axis, Search},
    snapshots,
    stage::{Stage, read_records},
    supervise::{Allowance, Supervisor},
};

/// The run on a boundless card may take this long, beyond three times the first run.
const SIZING_TIME: Duration = Duration::from_secs(20);
/// Each of its processes may take this much more RAM than the largest has so far.
const SIZING_RAM: Bytes = Bytes::gib(2);

#[derive(Clone)]
pub struct Program {
    pub command: Vec<OsString>,
    /// With none, the real device is measured.
    pub gpu: Option<VirtualGpu>,
    /// With none, the best that the system offers.
    pub guard: Option<Guard>,
    /// Stop after this many iterations of the training loop.
    pub steps: Option<u64>,
    /// The seconds to spend, before that, on finding the largest batch.
    pub look_ahead: u32,
    /// Where to save a snapshot with its history.
    pub snapshot: Option<PathBuf>,
    /// Run one rank, which stands for a job of this size.
    pub world_size: Option<u32>,
    /// Fetch only the headers of the weights that come from the Hub.
    pub no_weights: bool,
    /// Let the program reach nothing but its own processes.
    pub offline: bool,
}

/// How one run of the program is seen.
#[derive(Clone, Copy, PartialEq)]
enum Manner {
    /// It has the terminal.
    Open,
    Silent,
    /// In silence and on a boundless card.
    Boundless(Allowance),
}

impl Program {
    /// Adds the run to `report`, however the program ends.
    pub fn run(&self, report: &mut Report, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let (guard, mut interrupts, started) = (self.begin(report)?, Interrupts::catch()?, Instant::now());
        let (findings, ending) = self.launch(guard, Manner::Open, &mut interrupts, progress)?;
        findings.describe_setup(report);
        let (saved, run) = (findings.snapshots.clone(), findings.judge(ending));
        let mut run = self.complete(run, guard, started.elapsed(), &mut interrupts, progress)?;
        if let Err(error) = saved.iter().try_for_each(|path| snapshots::add_causes(path, &run.ooms)) {
            let message = format!("The causes could not be added to the snapshot: {error}.");
            run.caveats.push(Caveat::new(CaveatKind::Unmeasured, message));
        }
        report.runs.push(run);
        Ok(())
    }

    /// Finds the largest number that fits in place of `{name}` in the command, one silent run at a time.
    pub fn search(&self, name: &str, report: &mut Report, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let placeholder = format!("{{{name}}}");
        let gpu = self
            .gpu
            .ok_or(Error::Input("--max runs the program many times, so only dry. Add --gpu NAME".into()))?;
        if !self
            .command
            .iter()
            .skip(1)
            .any(|word| word.to_str().is_some_and(|word| word.contains(&placeholder)))
        {
            return Err(Error::Input(format!(
                "the command has no {placeholder}. Put it where the number goes, as in --batch-size {placeholder}"
            )));
        }
        let at = |Attempt { value, gpu }| {
            let fill = |word: &OsString| {
                word.to_str()
                    .map_or(word.clone(), |word| word.replace(&placeholder, &value.to_string()).into())
            };
            Self { command: self.command.iter().map(fill).collect(), gpu: Some(gpu), ..self.clone() }
        };
        let (guard, mut interrupts, axis) = (self.begin(report)?, Interrupts::catch()?, Axis::called(name));
        // Batch normalisation refuses a batch of one.
        let start = if axis == Some(Axis::Length) { [128, 512] } else { [2, 8] };
        let mut search =
            Search::new(gpu, 1.0, self.world_size.is_some() || gpu.count > 1, start, search::LIMIT);
        let (mut waiting, mut longest) = (VecDeque::from(search.next()), Duration::ZERO);
        while let Some(attempt) = waiting.pop_front() {
            progress(Progress::Trying(attempt.value));
            let started = Instant::now();
            let (findings, ending) =
                at(attempt).launch(guard, Manner::Silent, &mut interrupts, &mut |_| ())?;
            if ending.cut == Some(Cut::Interrupt) {
                break;
            }
            longest = longest.max(started.elapsed());
            findings.describe_setup(report);
            search.learn(attempt, findings.judge(ending));
            waiting.retain(|attempt| search.wants(*attempt));
            if waiting.is_empty() {
                waiting.extend(search.next());
            }
        }

        let (maximum, runs) = search.finish(name);
        report.maxima.push(maximum);
        axis.inspect(|axis| axis.note_answer(report));
        for (value, run) in runs {
            let run = at(Attempt { value, gpu }).complete(run, guard, longest, &mut interrupts, progress)?;
            let along = |wanted| (axis == Some(wanted)).then_some(value);
            report.runs.push(Run { batch: along(Axis::Batch), length: along(Axis::Length), ..run });
        }
        Ok(())
    }

    /// Checks the command, chooses the guard, and writes both down.
    fn begin(&self, report: &mut Report) -> Result<Guard> {
        python::locate(self.command.first().ok_or(Error::Input("there is no command to run".into()))?)?;
        let guard = if self.gpu.is_some() { guard::choose(self.guard)? } else { Guard::None };
        report.program = self.command.iter().map(|word| word.to_string_lossy().into()).collect();
        (report.gpu, report.guard) = (self.gpu.map(VirtualGpu::describe), Some(guard));
        Ok(guard)
    }

    /// Adds what a run that `took` this long cannot say of itself, such as its need if it ran out of memory.
    fn complete(
        &self,
        mut run: Run,
        guard: Guard,
        took: Duration,
        interrupts: &mut Interrupts,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Run> {
        if run.verdict == Verdict::Oom {
            // Only a guarded dry run can safely be run twice.
            let second_guard = if guard == Guard::None { guard::choose(None).ok() } else { Some(guard) };
            let mut boundless = None;
            if let Some(guard) = second_guard.filter(|_| self.gpu.is_some()) {
                progress(Progress::Sizing);
                let manner = Manner::Boundless(Allowance {
                    until: Instant::now() + SIZING_TIME + took * 3,
                    resident: host::peak_of_children() + SIZING_RAM,
                });
                let (findings, ending) = self.launch(guard, manner, interrupts, &mut |_| ())?;
                boundless = Some(findings.judge(ending));
            }
            add_need(&mut run, boundless);
        }
        let refusals = ["Permission denied", "Read-only file", "Value too large for defined data type"];
        let was_refused = |error: &String| refusals.iter().any(|words| error.contains(words));
        if guard != Guard::None && run.error.as_ref().is_some_and(was_refused) {
            let message = "The file guard may have refused this write. Have the program write to a new file in \
                           the working directory, or add --allow-writes if nothing that it writes matters.";
            run.caveats.push(Caveat::new(CaveatKind::Environment, message));
        }
        run.caveats.extend(self.world_size.map(lone_rank));
        Ok(run)
    }

    /// Runs the command once.
    fn launch(
        &self,
        guard: Guard,
        manner: Manner,
        interrupts: &mut Interrupts,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(Findings, Ending)> {
        let mut stage = Stage::new(self.gpu)?;
        stage.offline = self.offline;
        if let Some(size) = self.world_size {
            stage.set(WORLD_VARIABLE, size.to_string());
        }
        if self.no_weights {
            let cache = stage.folder("hub")?;
            ["HF_HUB_CACHE", "VRAMSCOPE_NO_WEIGHTS"].into_iter().for_each(|name| stage.set(name, &cache));
        }
        let mut guarded = Guarded::new(guard, &stage, &self.command[0])?;
        let command = guarded.command.args(&self.command[1..]);
        command.env("VRAMSCOPE_STEPS", self.steps.unwrap_or(0).to_string());
        command.env("VRAMSCOPE_LOOK_AHEAD", self.look_ahead.to_string());
        let snapshot = self.snapshot.as_ref().filter(|_| manner == Manner::Open);
        let snapshots = stage.folder("snapshots")?;
        command.envs(snapshot.map(|_| ("VRAMSCOPE_SNAPSHOTS", &snapshots)));
        command.envs(matches!(manner, Manner::Boundless(_)).then_some((BOUNDLESS_VARIABLE, "1")));
        let notice = stage.root().join("exit-code");
        let mut command = keeper::around(command, Some(&notice))?;
        let child = match manner {
            Manner::Open => Child::in_foreground(&mut command)?,
            _ => {
                Child::in_background(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stage.log()?))?
            }
        };

        let allowance = if let Manner::Boundless(allowance) = manner { Some(allowance) } else { None };
        let (is_dry, is_open) = (self.gpu.is_some(), manner == Manner::Open);
        let ending = Supervisor { stage: &stage, notice, is_dry, is_open, allowance }
            .wait(child, interrupts, progress)?;
        let mut findings =
            Findings::gather(&read_records(&stage.records_folder())?, self.gpu, guarded.mirror.as_deref())?;
        findings.last_words = stage.last_words();
        guarded.finish(&stage, &mut findings.run)?;
        if let Some(target) = snapshot {
            match snapshots::collect(&snapshots, target) {
                Ok(saved) if saved.is_empty() => findings
                    .unmeasured("No snapshot was saved: the program was killed, or never used the GPU."),
                Ok(saved) => findings.snapshots = saved,
                Err(error) => findings.unmeasured(&format!("The snapshot could not be saved: {error}.")),
            }
        }
        Ok((findings, ending))
    }
}
