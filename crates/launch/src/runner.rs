//! Launches the user's program, and launches it again to learn more.

use std::{
    env,
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use vramscope_gpus::VirtualGpu;
use vramscope_guard::kept;
use vramscope_judge::{
    Contacts, Ending, Findings, Stop, bound_guesses, find_needs, stand_for_ranks, try_cures,
};
use vramscope_monitor::host;
use vramscope_protocol::variables;
use vramscope_report::{Bytes, Caveat, CaveatKind, Cure, Guard, Leaning, Report, Run};

use crate::{
    Program, Progress,
    child::Child,
    error::{Context, Error, Result},
    guard::{self, Guarded},
    interrupts::Interrupts,
    python,
    scratch::allocator_variables,
    snapshots,
    supervise::{Allowance, Supervisor},
};

/// A run that the user did not ask for may take this long, beyond three times the longest one that they did. If that
/// was shortened and this is not, it is thirty times.
const SPARE_TIME: Duration = Duration::from_secs(20);
/// Each of its processes may take this much more RAM than the largest has so far.
const SPARE_RAM: Bytes = Bytes::gib(2);

/// Why a program is launched.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// The user's own run, on the terminal.
    Shown,
    /// One of a search.
    Hidden,
    /// To learn more about an earlier run.
    Again(Changes),
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Changes {
    placeholders: Leaning,
    cure: Option<Cure>,
}

/// Launches a program, or several that differ in their arguments and cards, under one choice of guard.
pub struct Runner {
    guard: Guard,
    interrupts: Interrupts,
    longest_run: Duration,
    /// Whether long generations are shortened. That ends with the first false prediction.
    skips_tokens: bool,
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
        report.program = program.words();
        (report.gpu, report.guard) = (program.gpu.map(VirtualGpu::describe), Some(guard));
        Ok(Self {
            guard,
            interrupts: Interrupts::catch()?,
            longest_run: Duration::ZERO,
            skips_tokens: true,
            snapshots: Vec::new(),
            contacts: Contacts::default(),
        })
    }

    /// Runs it on the terminal, and then as often as it takes to answer for it.
    pub(crate) fn run_shown(
        &mut self,
        program: &Program,
        report: &mut Report,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Run> {
        let (findings, ending) = self.launch(program, self.guard, Purpose::Shown, progress)?;
        findings.describe_setup(report);
        let mut run = self.with_need(program, findings.judge(ending), None, progress)?;
        if let Err(error) = self.snapshots.iter().try_for_each(|path| snapshots::add_causes(path, &run.ooms))
        {
            let message = format!("The causes could not be added to the snapshot: {error}.");
            run.caveats.push(Caveat::new(CaveatKind::Unmeasured, message));
        }
        let mut run = self.bound(program, run, None, progress)?;
        if program.snapshot.is_some() && !run.placeholders.is_usual() {
            let message =
                "The snapshot is of the first run, and the figures are of one with other placeholders.";
            run.caveats.push(Caveat::new(CaveatKind::Unmeasured, message));
        }
        let mut run = self.complete(program, run, progress)?;
        self.suggest(program, &mut run, report.allocator_settings.as_deref(), progress)?;
        Ok(run)
    }

    /// Runs it with its output hidden, and notes its versions in `report`. Gives `None` if it was interrupted.
    pub fn run_hidden(&mut self, program: &Program, report: &mut Report) -> Result<Option<Run>> {
        let (findings, ending) = self.launch(program, self.guard, Purpose::Hidden, &mut |_| ())?;
        if ending.stop == Some(Stop::Interrupt) {
            return Ok(None);
        }
        findings.describe_setup(report);
        let run = findings.judge(ending);
        // A search takes the largest case, so what has run out is not tried with less.
        let run = if run.verdict.finished() { self.bound(program, run, None, &mut |_| ())? } else { run };
        Ok(Some(run).filter(|_| !self.interrupts.any()))
    }

    /// Adds what a run cannot say of itself, such as its need if it ran out of memory.
    pub fn complete(
        &mut self,
        program: &Program,
        run: Run,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Run> {
        let mut run = self.with_need(program, run, None, progress)?;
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

    fn with_need(
        &mut self,
        program: &Program,
        run: Run,
        cure: Option<Cure>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Run> {
        // A server sizes itself to its card, so a card with no limit would show nothing.
        if run.server().is_some() || run.needed_at_least.is_some() {
            return Ok(run);
        }
        let unlimited = Program { gpu: program.gpu.map(VirtualGpu::without_limit), ..program.clone() };
        let changes = Changes { placeholders: run.placeholders, cure };
        let mut result = [((), run)];
        find_needs(&mut result, |_| {
            if self.guard_for_more(program).is_some() {
                progress(Progress::FindingNeed);
            }
            self.run_again(&unlimited, changes).map(|run| vec![run])
        })?;
        let [(_, run)] = result;
        Ok(run)
    }

    fn bound(
        &mut self,
        program: &Program,
        run: Run,
        cure: Option<Cure>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Run> {
        bound_guesses(run, |placeholders| {
            if env::var_os(variables::PLACEHOLDERS).is_some() {
                return Ok(None);
            }
            progress(Progress::Bounding);
            self.run_whole(program, Changes { placeholders, cure }, progress)
        })
    }

    fn suggest(
        &mut self,
        program: &Program,
        run: &mut Run,
        settings: Option<&str>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        if self.guard_for_more(program).is_none() {
            return Ok(());
        }
        let placeholders = run.placeholders;
        try_cures(run, |cure| {
            // A program that has settings may make them itself, and so undo the change.
            if cure == Cure::ExpandableSegments && settings.is_some() {
                return Ok(None);
            }
            progress(Progress::Suggesting);
            match self.run_whole(program, Changes { placeholders, cure: Some(cure) }, progress)? {
                Some(cured) if cured.verdict.finished() && placeholders.is_usual() => {
                    self.bound(program, cured, Some(cure), progress).map(Some)
                }
                cured => Ok(cured),
            }
        })
    }

    /// Runs it again, and finds its need if it runs out of memory.
    fn run_whole(
        &mut self,
        program: &Program,
        changes: Changes,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Option<Run>> {
        let run = self.run_again(program, changes)?;
        run.map(|run| self.with_need(program, run, changes.cure, progress)).transpose()
    }

    /// Only a guarded dry run can safely be run a second time.
    fn guard_for_more(&mut self, program: &Program) -> Option<Guard> {
        if program.gpu.is_none() || guard::unsupervised().is_some() || self.interrupts.any() {
            return None;
        }
        if self.guard == Guard::None { guard::choose(None).ok() } else { Some(self.guard) }
    }

    fn run_again(&mut self, program: &Program, changes: Changes) -> Result<Option<Run>> {
        let Some(guard) = self.guard_for_more(program) else { return Ok(None) };
        let (findings, ending) = self.launch(program, guard, Purpose::Again(changes), &mut |_| ())?;
        Ok(Some(Run { placeholders: changes.placeholders, ..findings.judge(ending) }))
    }

    fn launch(
        &mut self,
        program: &Program,
        guard: Guard,
        purpose: Purpose,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(Findings, Ending)> {
        let first = self.launch_once(program, guard, purpose, progress)?;
        let is_void =
            first.0.has_false_history() && !matches!(first.1.stop, Some(Stop::Time | Stop::HostMemory));
        let Some(guard) = is_void.then(|| self.guard_for_more(program)).flatten() else { return Ok(first) };
        progress(Progress::Unshortening);
        self.skips_tokens = false;
        let changes = if let Purpose::Again(changes) = purpose { changes } else { Changes::default() };
        let second = self.launch_once(program, guard, Purpose::Again(changes), &mut |_| ())?;
        let ends_alike = second.1.stop == first.1.stop && second.1.exit_code == first.1.exit_code;
        Ok(if second.0.can_replace(&first.0, ends_alike) { second } else { first })
    }

    fn launch_once(
        &mut self,
        program: &Program,
        guard: Guard,
        purpose: Purpose,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(Findings, Ending)> {
        let (started, mut scratch, is_shown) =
            (Instant::now(), program.scratch()?, purpose == Purpose::Shown);
        let mut allowance = None;
        if !self.skips_tokens {
            scratch.set(variables::SKIP_TOKENS, "off");
        }
        if let Purpose::Again(Changes { placeholders, cure }) = purpose {
            scratch.is_second_run = true;
            scratch.set(variables::PLACEHOLDERS, <&str>::from(placeholders));
            scratch.set(variables::CURE, cure.map_or("", Into::into));
            if cure == Some(Cure::ExpandableSegments) {
                for (name, settings) in allocator_variables("expandable_segments:True") {
                    scratch.set(name, settings);
                }
            }
            let until = started + SPARE_TIME + self.longest_run * if self.skips_tokens { 3 } else { 30 };
            allowance = Some(Allowance { until, resident: host::peak_of_children() + SPARE_RAM });
        }
        let (snapshot, snapshots) =
            (program.snapshot.as_ref().filter(|_| is_shown), scratch.folder("snapshots")?);
        if snapshot.is_some() {
            scratch.set(variables::SNAPSHOTS, &snapshots);
        }
        let keep = if is_shown && guard != Guard::None { &program.keep[..] } else { &[] };
        kept::ask(scratch.root(), keep).to("write to TMPDIR")?;
        log::info!("starting {:?}", program.command);
        let mut guarded = Guarded::new(guard, &scratch, &program.command[0])?;
        let exit_file = scratch.root().join("exit-code");
        let notebook = program.place_of_notebook();
        let (before, rest) = program.command.split_at(notebook.unwrap_or(1));
        guarded.command.args(&before[1..]).args(notebook.map(|_| scratch.script("notebook"))).args(rest);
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
        let not_kept = kept::deliver(scratch.root(), keep).into_iter();
        findings.run.caveats.extend(not_kept.map(|message| Caveat::new(CaveatKind::Environment, message)));
        if let Some(target) = snapshot {
            match snapshots::collect(&snapshots, target) {
                Ok(saved) if saved.is_empty() => findings
                    .unmeasured("No snapshot was saved: the program was killed, or never used the GPU."),
                Ok(saved) => self.snapshots = saved,
                Err(error) => findings.unmeasured(&format!("The snapshot could not be saved: {error}.")),
            }
        }
        if allowance.is_none() {
            self.longest_run = self.longest_run.max(started.elapsed());
        }
        Ok((findings, ending))
    }
}
