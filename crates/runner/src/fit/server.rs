//! A worker that has built the model, and forks to run cells.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use vramscope_gpus::VirtualGpu;
use vramscope_record::{BOUNDLESS_VARIABLE, FOLDER_VARIABLE, WORLD_VARIABLE};
use vramscope_report::{CaveatKind, Report, Run};

use crate::{
    Job, Progress,
    assemble::{Ending, Findings},
    error::{Error, Result},
    interrupts::Interrupts,
    job::Shape,
    stage::{Stage, read_records},
    worker::Worker,
};

/// One run of the work.
#[derive(Clone, PartialEq, Serialize)]
pub struct Cell {
    pub job: Job,
    #[serde(flatten)]
    pub shape: Shape,
    /// The kind of card. The job says how many there are.
    #[serde(skip)]
    pub gpu: VirtualGpu,
    pub boundless: bool,
}

impl Cell {
    /// The cards that its one process sees.
    pub fn machine(&self) -> VirtualGpu {
        VirtualGpu { count: if self.job.has_ranks() { 1 } else { self.job.cards }, ..self.gpu }
    }

    fn environment(&self, records: &Path) -> BTreeMap<&'static str, PathBuf> {
        let mut variables = self.machine().to_env().to_vec();
        if self.job.has_ranks() {
            // Past 128 ranks NCCL would wait for other roots.
            variables.extend(
                [WORLD_VARIABLE, "TORCH_NCCL_RANKS_PER_ROOT"].map(|name| (name, self.job.cards.to_string())),
            );
        }
        variables.extend(
            self.job.alloc_conf.iter().flat_map(|settings| crate::stage::allocator_variables(settings)),
        );
        variables.extend(self.boundless.then(|| (BOUNDLESS_VARIABLE, "1".into())));
        variables
            .into_iter()
            .map(|(name, value)| (name, value.into()))
            .chain([(FOLDER_VARIABLE, records.into())])
            .collect()
    }
}

#[derive(Serialize)]
struct Request<'a> {
    id: usize,
    #[serde(flatten)]
    cell: &'a Cell,
    environment: BTreeMap<&'static str, PathBuf>,
}

#[derive(Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
enum Reply {
    Tokens { id: usize, done: u64 },
    Done { id: usize, exit_code: i32 },
}

pub struct Server<'a> {
    pub worker: Worker<'a>,
    pub stage: &'a Stage,
    pub interrupts: Interrupts,
    pub progress: &'a mut dyn FnMut(Progress),
    /// The versions and settings that the cells have told of.
    pub setup: Report,
    pub served: usize,
}

impl Server<'_> {
    pub fn is_interrupted(&mut self) -> bool {
        self.interrupts.any()
    }

    /// Runs cells side by side, and gives their runs in the same order; `None` for those that were interrupted.
    ///
    /// `activity` says what is going on, given how many are done.
    pub fn run(&mut self, cells: &[Cell], activity: impl Fn(usize) -> Progress) -> Result<Vec<Option<Run>>> {
        let mut runs = vec![None; cells.len()];
        if cells.is_empty() || self.is_interrupted() {
            return Ok(runs);
        }
        let request = |(id, cell): (usize, _)| {
            let records = self.stage.folder(&format!("cell{}", self.served + id))?;
            Ok(Request { id, cell, environment: Cell::environment(cell, &records) })
        };
        let requests: Vec<_> = cells.iter().enumerate().map(request).collect::<Result<_>>()?;
        self.served += cells.len();
        self.worker.send(&requests)?;

        (self.progress)(activity(0));
        let mut tokens = vec![0; cells.len()];
        let total = cells.iter().filter_map(|cell| cell.job.new_tokens).sum();
        while runs.iter().any(Option::is_none) {
            match self.worker.receive(&mut self.interrupts) {
                Ok(Reply::Tokens { id, done }) => tokens[id] = done,
                Ok(Reply::Done { id, exit_code }) => {
                    runs[id] = Some(self.judge(
                        &cells[id],
                        &requests[id].environment[FOLDER_VARIABLE],
                        exit_code,
                    )?);
                    tokens[id] = cells[id].job.new_tokens.unwrap_or(0);
                }
                Err(Error::Interrupted) => break,
                Err(error) => return Err(error),
            }
            (self.progress)(match total {
                0 => activity(runs.iter().flatten().count()),
                _ => Progress::Generating { done: tokens.iter().sum(), total },
            });
        }
        Ok(runs)
    }

    fn judge(&mut self, cell: &Cell, records: &Path, exit_code: i32) -> Result<Run> {
        let findings = Findings::gather(&read_records(records)?, Some(cell.machine()), None)?;
        if self.setup.versions.is_empty() {
            findings.describe_setup(&mut self.setup);
        }
        let mut run = findings.judge(Ending::by_itself(exit_code));
        // DDP times itself for its log, which decides nothing.
        run.caveats.retain(|caveat| caveat.kind != CaveatKind::VirtualTime);
        Ok(Run { batch: Some(cell.shape.batch), length: cell.shape.length, ..run })
    }
}
