//! The worker pool: one worker builds the model, and forks to run each cell.
//!
//! Callers decide from the runs that they ask for, and from nothing else. What is started early on a free core
//! therefore changes how long an answer takes, and never the answer.

use std::path::PathBuf;

use vramscope_gpus::VirtualGpu;
use vramscope_judge::Ending;
use vramscope_launch::{Error, Progress, Result, Worker, allocator_variables};
use vramscope_protocol::{
    job::Job,
    variables,
    worker::{self, Reply, Request},
};
use vramscope_report::{Bytes, CaveatKind, Report, Run, Verdict};

use super::recipe;
use crate::{parallel, sizes::Shape};

/// What a cell may add to the RAM that it shares with the worker.
const RAM_OF_A_CELL: Bytes = Bytes::gib(1);

/// One run of the work.
#[derive(Clone, PartialEq)]
pub struct Cell {
    pub job: Job,
    pub shape: Shape,
    /// The kind of card. The job says how many there are.
    pub gpu: VirtualGpu,
}

impl Cell {
    /// The cards that its one process sees.
    pub fn machine(&self) -> VirtualGpu {
        VirtualGpu { count: if self.job.has_ranks() { 1 } else { self.job.cards }, ..self.gpu }
    }

    pub fn without_limit(&self) -> Self {
        Self { gpu: self.gpu.without_limit(), ..self.clone() }
    }
}

/// A cell whose run is wanted now.
pub struct Order {
    pub cell: Cell,
    /// What will be wanted next if it runs out of memory.
    pub if_out_of_memory: Option<Cell>,
}

impl Order {
    pub fn of(cell: Cell) -> Self {
        Self { cell, if_out_of_memory: None }
    }
}

/// A process that has been started. Its index is its id.
struct Process {
    cell: Cell,
    records: PathBuf,
    /// The tokens at which earlier processes for the cell mispredicted the steps that they skipped.
    mistakes: Vec<u64>,
    /// Whether this one has mispredicted too, so that its run does not count.
    is_void: bool,
    tokens: u64,
    exit_code: Option<i32>,
}

impl Process {
    fn message(&self, id: usize) -> worker::Cell {
        let Cell { job, shape, .. } = &self.cell;
        let mut settings = self.cell.machine().to_env().to_vec();
        if job.has_ranks() {
            settings.push((variables::WORLD_SIZE, job.cards.to_string()));
            // Past 128 ranks NCCL would wait for other roots.
            settings.push(("TORCH_NCCL_RANKS_PER_ROOT", job.cards.to_string()));
        }
        settings.extend(job.alloc_conf.as_deref().into_iter().flat_map(allocator_variables));
        let environment = settings.into_iter().map(|(name, value)| (name.into(), value.into()));
        worker::Cell {
            id,
            job: recipe::with_defaults(job),
            recipe: recipe::of(&self.cell, None),
            packages: job.packages(),
            batch: shape.batch,
            length: shape.length,
            mistakes: self.mistakes.clone(),
            environment: environment.chain([(variables::RECORD.into(), self.records.clone())]).collect(),
        }
    }
}

pub struct WorkerPool<'a> {
    pub worker: Worker,
    progress: &'a mut dyn FnMut(Progress),
    /// The versions and settings that the cells have recorded.
    pub setup: Report,
    /// The tokens that each cell generates.
    new_tokens: u64,
    /// How many cells may run at once.
    slots: usize,
    processes: Vec<Process>,
    /// What will probably be ordered later, the likeliest first. It runs on any core that is free.
    pub expected: Vec<Cell>,
}

impl<'a> WorkerPool<'a> {
    pub fn new(worker: Worker, progress: &'a mut dyn FnMut(Progress), new_tokens: u64) -> Self {
        let slots = parallel::slots(RAM_OF_A_CELL);
        log::info!("running up to {slots} cells at a time");
        Self {
            worker,
            progress,
            setup: Report::default(),
            new_tokens,
            slots,
            processes: Vec::new(),
            expected: Vec::new(),
        }
    }

    pub fn is_interrupted(&mut self) -> bool {
        self.worker.is_interrupted()
    }

    /// Gives the runs in the same order; `None` for those that were interrupted. No cell is ever run twice.
    ///
    /// `activity` says what is going on, given how many are done.
    pub fn run(
        &mut self,
        orders: &[Order],
        activity: impl Fn(usize) -> Progress,
    ) -> Result<Vec<Option<Run>>> {
        let mut runs = vec![None; orders.len()];
        loop {
            for (order, run) in orders.iter().zip(&mut runs).filter(|(_, run)| run.is_none()) {
                *run = self.judge(&order.cell)?;
            }
            let done = runs.iter().flatten().count();
            if done == orders.len() || self.is_interrupted() {
                return Ok(runs);
            }
            self.fill_slots(orders, &runs)?;
            match self.wait(orders, activity(done)) {
                Err(Error::Interrupted) => return Ok(runs),
                other => other?,
            }
        }
    }

    /// Starts cells on the free cores: those that were ordered, then those that will be next, then those that may be.
    fn fill_slots(&mut self, orders: &[Order], runs: &[Option<Run>]) -> Result<()> {
        let next = |verdict: Option<Verdict>| {
            let orders = orders.iter().zip(runs);
            let matching = orders.filter(move |(_, run)| run.as_ref().map(|run| run.verdict) == verdict);
            matching.filter_map(|(order, _)| order.if_out_of_memory.as_ref())
        };
        let sure = orders.iter().map(|order| &order.cell).chain(next(Some(Verdict::Oom)));
        // Two cores are often two threads of one, on which a guess would slow the ordered cells.
        let (slots, for_guesses) = (self.slots, self.slots / 2);
        let expected = std::mem::take(&mut self.expected);
        let queue =
            sure.chain(&expected).map(|cell| (cell, slots)).chain(next(None).map(|cell| (cell, for_guesses)));

        let mut running = self.processes.iter().filter(|process| process.exit_code.is_none()).count();
        let mut cells = Vec::new();
        for (cell, slots) in queue {
            if running >= slots {
                break;
            }
            let mistakes = match self.latest(cell) {
                None => Vec::new(),
                Some(process) if process.is_void => process.mistakes.clone(),
                Some(_) => continue,
            };
            let id = self.processes.len();
            let records = self.worker.scratch.empty_folder(&format!("cell{id}"))?;
            let process =
                Process { cell: cell.clone(), records, mistakes, is_void: false, tokens: 0, exit_code: None };
            cells.push(process.message(id));
            self.processes.push(process);
            running += 1;
        }
        self.expected = expected;
        self.worker.send(&Request::RunCells { cells })
    }

    /// Waits until any process ends.
    fn wait(&mut self, orders: &[Order], activity: Progress) -> Result<()> {
        let total = self.new_tokens * orders.len() as u64;
        loop {
            let tokens = orders.iter().filter_map(|order| self.latest(&order.cell)).map(|each| each.tokens);
            let progress =
                if total > 0 { Progress::Generating { done: tokens.sum(), total } } else { activity };
            (self.progress)(progress);
            match self.worker.receive()? {
                Reply::Tokens { id, done } => self.processes[id].tokens = done,
                Reply::Irregular { id, token } => {
                    log::info!(
                        "the steps from token {token} were not as predicted, so the cell starts again"
                    );
                    self.processes[id].mistakes.push(token);
                    self.processes[id].is_void = true;
                }
                Reply::Done { id, exit_code } => {
                    let process = &mut self.processes[id];
                    (process.exit_code, process.tokens) = (Some(exit_code), self.new_tokens);
                    return Ok(());
                }
                other => return Err(self.worker.unexpected(&other)),
            }
        }
    }

    fn latest(&self, cell: &Cell) -> Option<&Process> {
        self.processes.iter().rfind(|process| process.cell.shape == cell.shape && process.cell == *cell)
    }

    /// The cell's run, if it has ended.
    fn judge(&mut self, cell: &Cell) -> Result<Option<Run>> {
        let Some(Process { records, exit_code: Some(exit_code), is_void: false, .. }) = self.latest(cell)
        else {
            return Ok(None);
        };
        let ending = Ending::by_itself(*exit_code);
        let findings = self.worker.scratch.findings(records, Some(cell.machine()), None)?;
        if self.setup.versions.is_empty() {
            findings.describe_setup(&mut self.setup);
        }
        let mut run = findings.judge(ending);
        // DDP times itself for its log, and a trainer reads the loss and counts the labels. That decides nothing.
        run.caveats.retain(|caveat| match caveat.kind {
            CaveatKind::VirtualTime => false,
            CaveatKind::UnknownFloat | CaveatKind::UnknownValue => {
                caveat.decisive || !caveat.file.as_ref().is_some_and(|file| file.contains("/trainer"))
            }
            _ => true,
        });
        Ok(Some(Run { batch: Some(cell.shape.batch), length: cell.shape.length, ..run }))
    }
}
