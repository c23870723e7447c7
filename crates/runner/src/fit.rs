//! Runs a model's workload on the virtual GPU, once for each batch and length.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use vramscope_gpus::VirtualGpu;
use vramscope_record::{BOUNDLESS_VARIABLE, FOLDER_VARIABLE};
use vramscope_report::{Guard, Report, Run, Verdict};

use crate::{
    Job, Progress,
    assemble::{Ending, Findings, add_need, tidy},
    error::{Error, Result},
    guard,
    interrupts::Interrupts,
    stage::{Stage, read_records},
    worker::Worker,
};

pub struct Fit {
    pub python: PathBuf,
    pub gpu: VirtualGpu,
    pub job: Job,
    pub batches: Vec<u64>,
    pub lengths: Vec<u64>,
}

#[derive(Clone, Copy, Serialize)]
struct Cell {
    batch: u64,
    length: u64,
    boundless: bool,
}

#[derive(Serialize)]
struct Request {
    id: usize,
    #[serde(flatten)]
    cell: Cell,
    environment: BTreeMap<&'static str, PathBuf>,
}

#[derive(Deserialize)]
struct Done {
    id: usize,
    exit_code: i32,
}

impl Fit {
    /// Adds the runs to `report`. After an interruption it holds the cells that were finished.
    pub fn run(&self, report: &mut Report, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        // transformers itself writes only to the download cache. A model's own code could write anywhere.
        let guard =
            if self.job.trust_remote_code { guard::choose(None).unwrap_or(Guard::None) } else { Guard::None };
        (report.gpu, report.guard) = (Some(self.gpu.describe()), Some(guard));

        progress(Progress::Starting);
        let (mut interrupts, stage) = (Interrupts::catch()?, Stage::new(Some(self.gpu))?);
        let mut worker = Worker::start(&self.python, "workload.fit", &stage, guard)?;
        let resolved = worker.set_up(&self.job, &mut interrupts)?;
        resolved.describe(&self.job, report);

        let mut server = Server { worker, stage: &stage, gpu: self.gpu, interrupts, served: 0 };
        let cell = |length| self.batches.iter().map(move |&batch| Cell { batch, length, boundless: false });
        let cells: Vec<_> = self.lengths.iter().copied().flat_map(cell).collect();
        let runs =
            server.run(&cells, report, &mut |done| progress(Progress::Cells { done, total: cells.len() }))?;

        let ran_out = |(_, run): &(&Cell, &Run)| run.verdict == Verdict::Oom;
        let again: Vec<_> = cells
            .iter()
            .zip(&runs)
            .filter(ran_out)
            .map(|(cell, _)| Cell { boundless: true, ..*cell })
            .collect();
        let mut boundless = server.run(&again, report, &mut |_| progress(Progress::Sizing))?.into_iter();
        for (cell, mut run) in cells.iter().zip(runs) {
            if run.verdict == Verdict::Oom {
                add_need(&mut run, boundless.next());
                // The model may not even have loaded on the true card.
                if let (Some(device), Some(whole)) = (run.devices.first_mut(), &run.boundless) {
                    device.load_allocated = whole.load_allocated;
                }
            }
            run.caveats.extend(resolved.caveats(&self.job, cell.length));
            tidy(&mut run.caveats);
            report.runs.push(run);
        }
        Ok(())
    }
}

/// A worker that has built the model, and forks to run cells.
struct Server<'a> {
    worker: Worker<'a>,
    stage: &'a Stage,
    gpu: VirtualGpu,
    interrupts: Interrupts,
    served: usize,
}

impl Server<'_> {
    /// Runs cells side by side, and gives their runs in the same order.
    fn run(
        &mut self,
        cells: &[Cell],
        report: &mut Report,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Vec<Run>> {
        let mut requests = Vec::new();
        for (id, &cell) in cells.iter().enumerate() {
            let folder = self.stage.folder(&format!("cell{}", self.served + id))?;
            let boundless = cell.boundless.then(|| (BOUNDLESS_VARIABLE, "1".into()));
            let environment = [(FOLDER_VARIABLE, folder)].into_iter().chain(boundless).collect();
            requests.push(Request { id, cell, environment });
        }
        self.served += cells.len();
        if !requests.is_empty() {
            self.worker.send(&requests)?;
        }

        let mut runs = vec![None; cells.len()];
        for done in 0..cells.len() {
            progress(done);
            let (id, exit_code) = match self.worker.receive(&mut self.interrupts) {
                Ok(Done { id, exit_code }) => (id, exit_code),
                Err(Error::Interrupted) => break,
                Err(error) => return Err(error),
            };
            let records = read_records(&requests[id].environment[FOLDER_VARIABLE])?;
            let findings = Findings::gather(&records, Some(self.gpu), None)?;
            findings.describe_setup(report);
            runs[id] = Some(findings.judge(Ending { exit_code, interrupted: false }));
        }
        let unfinished = || Run { error: Some("it was interrupted".into()), ..Run::default() };
        let place = |(run, cell): (Option<Run>, &Cell)| Run {
            batch: Some(cell.batch),
            length: Some(cell.length),
            ..run.unwrap_or_else(unfinished)
        };
        Ok(runs.into_iter().zip(cells).map(place).collect())
    }
}
