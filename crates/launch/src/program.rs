//! Runs the user's own program.

use std::{
    ffi::OsString,
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use vramscope_gpus::VirtualGpu;
use vramscope_guard::Policy;
use vramscope_judge::{Contacts, Ending, Findings, Stop, find_needs, stand_for_ranks};
use vramscope_monitor::{Driver, host};
use vramscope_protocol::variables;
use vramscope_report::{Bytes, Caveat, CaveatKind, Guard, Report, Run};

use crate::{
    Progress,
    child::Child,
    error::{Error, Result},
    guard::{self, Guarded},
    interrupts::Interrupts,
    python,
    scratch::Scratch,
    snapshots,
    supervise::{Allowance, Supervisor},
};

/// The run on a card with no limit may take this long, beyond three times the longest run so far.
const UNLIMITED_TIME: Duration = Duration::from_secs(20);
/// Each of its processes may take this much more RAM than the largest has so far.
const UNLIMITED_RAM: Bytes = Bytes::gib(2);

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
    /// Which rank of that job to run.
    pub rank: u32,
    /// Load models without their weights.
    pub no_weights: bool,
    pub network: Policy,
    /// Keep the estimated timeline.
    pub trace: bool,
}

impl Program {
    /// Runs it on the terminal. Adds the run to `report`, however the program ends.
    pub fn run(&self, report: &mut Report, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let mut runner = Runner::new(self, report)?;
        let (findings, ending) = runner.launch(self, runner.guard, Output::Shown, None, progress)?;
        findings.describe_setup(report);
        let mut run = runner.complete(self, findings.judge(ending), progress)?;
        if let Err(error) =
            runner.snapshots.iter().try_for_each(|path| snapshots::add_causes(path, &run.ooms))
        {
            let message = format!("The causes could not be added to the snapshot: {error}.");
            run.caveats.push(Caveat::new(CaveatKind::Unmeasured, message));
        }
        if self.gpu.is_none()
            && run.devices.is_empty()
            && matches!(Driver::open(), Err(vramscope_monitor::Error::NoDriver))
        {
            let message =
                "This machine has no NVIDIA driver. For a virtual card, put --gpu NAME before the command.";
            run.caveats.push(Caveat::decisive(CaveatKind::Environment, message));
        }
        runner.contacts.describe(&mut run);
        report.runs.push(run);
        Ok(())
    }

    fn scratch(&self) -> Result<Scratch> {
        let mut scratch = Scratch::new(self.gpu)?;
        scratch.network = self.network.clone();
        scratch.keep_timeline(self.trace);
        scratch.set(variables::STEPS, self.steps.unwrap_or(0).to_string());
        scratch.set(variables::LOOK_AHEAD, self.look_ahead.to_string());
        if let Some(size) = self.world_size {
            scratch.set(variables::WORLD_SIZE, size.to_string());
            scratch.set(variables::RANK, self.rank.to_string());
            // Whatever the user's shell has left there would be taken for a launcher's word.
            scratch.set("LOCAL_RANK", "-1");
        }
        if self.no_weights {
            let cache = scratch.folder("hub")?;
            scratch.set("HF_HUB_CACHE", &cache);
            scratch.set(variables::NO_WEIGHTS, &cache);
            if let Some(own) = vramscope_guard::hub_cache().and_then(|own| own.canonicalize().ok()) {
                scratch.set(variables::USERS_HUB_CACHE, own);
            }
        }
        Ok(scratch)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Output {
    Shown,
    Hidden,
}

/// Launches a program, or several that differ in their arguments and cards, under one choice of guard.
pub struct Runner {
    guard: Guard,
    interrupts: Interrupts,
    longest_run: Duration,
    /// Where the snapshots of the run that was shown were saved.
    snapshots: Vec<PathBuf>,
    /// That of every run so far, hidden or not.
    pub contacts: Contacts,
}

impl Runner {
    /// Checks the command, chooses the guard, and writes both in the report.
    pub fn new(program: &Program, report: &mut Report) -> Result<Self> {
        python::locate(program.command.first().ok_or(Error::Input("there is no command to run".into()))?)?;
        let guard = if program.gpu.is_some() { guard::choose(program.guard)? } else { Guard::None };
        if program.gpu.is_some() || program.network.offline {
            guard::check_network(&program.network)?;
        }
        report.program = program.command.iter().map(|word| word.to_string_lossy().into()).collect();
        (report.gpu, report.guard) = (program.gpu.map(VirtualGpu::describe), Some(guard));
        Ok(Self {
            guard,
            interrupts: Interrupts::catch()?,
            longest_run: Duration::ZERO,
            snapshots: Vec::new(),
            contacts: Contacts::default(),
        })
    }

    /// Runs it with its output hidden, and notes its versions in `report`. Gives `None` if it was interrupted.
    pub fn run_hidden(&mut self, program: &Program, report: &mut Report) -> Result<Option<Run>> {
        let (findings, ending) = self.launch(program, self.guard, Output::Hidden, None, &mut |_| ())?;
        if ending.stop == Some(Stop::Interrupt) {
            return Ok(None);
        }
        findings.describe_setup(report);
        Ok(Some(findings.judge(ending)))
    }

    /// Adds what a run cannot say of itself, such as its need if it ran out of memory.
    pub fn complete(
        &mut self,
        program: &Program,
        run: Run,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Run> {
        // A server sizes itself to its card, so a card with no limit would show nothing.
        if run.server().is_some() {
            return Ok(run);
        }
        let mut result = [(program, run)];
        find_needs(&mut result, |_| self.run_unlimited(program, progress).map(|run| vec![run]))?;
        let [(_, mut run)] = result;

        let refusals = ["Permission denied", "Read-only file", "Value too large for defined data type"];
        let was_refused = |error: &String| refusals.iter().any(|words| error.contains(words));
        if self.guard != Guard::None && run.error.as_ref().is_some_and(was_refused) {
            let message = "The file guard may have refused this write. Have the program write to a new file in \
                           the working directory, or add --allow-writes if nothing that it writes matters.";
            run.caveats.push(Caveat::new(CaveatKind::Environment, message));
        }
        if let Some(size) = program.world_size {
            stand_for_ranks(&mut run, size);
        }
        Ok(run)
    }

    /// Only a guarded dry run can safely be run a second time.
    fn run_unlimited(
        &mut self,
        program: &Program,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Option<Run>> {
        let can_be_closed = guard::unsupervised().is_none();
        let Some(gpu) = program.gpu.filter(|_| can_be_closed && !self.interrupts.any()) else {
            return Ok(None);
        };
        let guard = if self.guard == Guard::None { guard::choose(None).ok() } else { Some(self.guard) };
        let Some(guard) = guard else { return Ok(None) };
        progress(Progress::FindingNeed);
        let allowance = Allowance {
            until: Instant::now() + UNLIMITED_TIME + self.longest_run * 3,
            resident: host::peak_of_children() + UNLIMITED_RAM,
        };
        let unlimited = Program { gpu: Some(gpu.without_limit()), ..program.clone() };
        let (findings, ending) =
            self.launch(&unlimited, guard, Output::Hidden, Some(allowance), &mut |_| ())?;
        Ok(Some(findings.judge(ending)))
    }

    fn launch(
        &mut self,
        program: &Program,
        guard: Guard,
        output: Output,
        allowance: Option<Allowance>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(Findings, Ending)> {
        let (started, mut scratch, is_shown) = (Instant::now(), program.scratch()?, output == Output::Shown);
        let (snapshot, snapshots) =
            (program.snapshot.as_ref().filter(|_| is_shown), scratch.folder("snapshots")?);
        if snapshot.is_some() {
            scratch.set(variables::SNAPSHOTS, &snapshots);
        }
        log::info!("starting {:?}", program.command);
        let mut guarded = Guarded::new(guard, &scratch, &program.command[0])?;
        let exit_file = scratch.root().join("exit-code");
        guarded.command.args(&program.command[1..]);
        let mut command = guarded.kept(Some(&exit_file))?;
        let mut child = if is_shown {
            Child::in_foreground(&mut command)?
        } else {
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(scratch.stderr().create()?);
            Child::in_background(&mut command)?
        };
        let supervisor = Supervisor { scratch: &scratch, exit_file, has_terminal: is_shown, allowance };
        let ending = supervisor.wait(&mut child, &mut self.interrupts, progress)?;

        let mut findings = scratch.findings(&scratch.records_folder(), program.gpu, guarded.mirror())?;
        findings.last_line = scratch.stderr().last_line();
        self.contacts.extend(guarded.finish(&scratch, &mut findings.run)?);
        if let Some(target) = snapshot {
            match snapshots::collect(&snapshots, target) {
                Ok(saved) if saved.is_empty() => findings
                    .unmeasured("No snapshot was saved: the program was killed, or never used the GPU."),
                Ok(saved) => self.snapshots = saved,
                Err(error) => findings.unmeasured(&format!("The snapshot could not be saved: {error}.")),
            }
        }
        self.longest_run = self.longest_run.max(started.elapsed());
        Ok((findings, ending))
    }
}
