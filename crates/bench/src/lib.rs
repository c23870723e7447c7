//! Measures a model's workload on the real device, for each batch and length.

mod cell;
mod neighbours;
mod statistics;
mod trial;

use std::path::PathBuf;

use vramscope_gpus::VirtualGpu;
use vramscope_guard::Policy;
use vramscope_judge::tidy_caveats;
use vramscope_launch::{Error, Progress, Result, Scratch, Worker};
use vramscope_monitor::{Driver, host};
use vramscope_plan::{Fit, Prepared, Shape, Sizes};
use vramscope_protocol::{
    job::Job,
    worker::{Hardware, RealCard, Request, Role},
};
use vramscope_report::{Gpu, Method, Report, Run};

use self::cell::Cells;

pub struct Bench {
    pub python: PathBuf,
    pub job: Job,
    pub method: Method,
    pub sizes: Sizes,
    /// Put the virtual GPU's prediction beside each cell.
    pub check: bool,
}

impl Bench {
    /// Adds the runs to `report`, and calls `keep` after each. An interruption ends the sweep early.
    pub fn run(
        &self,
        report: &mut Report,
        progress: &mut dyn FnMut(Progress),
        keep: &mut dyn FnMut(&Report),
    ) -> Result<()> {
        progress(Progress::Starting);
        let mut scratch = Scratch::new(None)?;
        scratch.set_allocator(self.job.alloc_conf.as_deref());
        let mut worker = Worker::start_bare(&self.python, Role::Bench, scratch)?;
        let (job, method) = (self.job.clone(), self.method.clone());
        let load = Request::Load { packages: job.packages(), job, method };
        let prepared = Prepared { job: &self.job, resolved: worker.set_up(&load)? };
        let defaults = Sizes { batches: vec![1, 8, 32], lengths: vec![10, 50, 100, 500], ..Sizes::default() };
        let shapes = prepared.shapes(&self.sizes, defaults, report)?;
        prepared.describe(report);
        let hardware = trial::hardware(&mut worker)?;
        let driver = hardware.card.as_ref().and_then(|_| Driver::open().ok());
        self.describe(&hardware, driver.as_ref(), report);
        let mut predictions = self.predict(hardware.card.as_ref(), &shapes, progress)?.into_iter();

        let mut cells =
            Cells { bench: self, resolved: &prepared.resolved, worker, card: hardware.card, driver };
        for &shape in &shapes {
            progress(Progress::Cells { done: report.runs.len(), total: shapes.len() });
            let mut run = match cells.measure(shape) {
                Err(Error::Interrupted) if !report.runs.is_empty() => return Ok(()),
                run => run?,
            };
            run.predicted = predictions.next().map(Box::new);
            run.caveats.extend(prepared.caveats(shape.length));
            tidy_caveats(&mut run.caveats);
            report.runs.push(run);
            keep(report);
        }
        Ok(())
    }

    fn describe(&self, hardware: &Hardware, driver: Option<&Driver>, report: &mut Report) {
        let card = hardware.card.as_ref();
        let device = card.map_or("cpu".into(), |card| format!("cuda:{}", card.index));
        report.method = Some(Method { device, threads: Some(hardware.threads), ..self.method.clone() });
        report.machine = Some(host::machine());
        report.gpu = card.map(|card| Gpu {
            id: VirtualGpu::from_env().map(|gpu| gpu.card.id.clone()),
            name: card.name.clone(),
            capacity: card.capacity,
            count: card.count,
        });
        report.versions.extend(hardware.versions.clone());
        report.versions.extend(driver.and_then(|driver| Some(("driver".into(), driver.version().ok()?))));
        report.allocator_settings.clone_from(&hardware.allocator_settings);
    }

    fn predict(
        &self,
        card: Option<&RealCard>,
        shapes: &[Shape],
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Vec<Run>> {
        if !self.check {
            return Ok(Vec::new());
        }
        let no_card = "--check compares a real GPU with the virtual one, and this runs on the CPU. Drop it";
        let card = card.ok_or(Error::Input(no_card.into()))?;
        let fit = Fit {
            python: self.python.clone(),
            gpus: vec![VirtualGpu::like(&card.name, card.capability, card.capacity)],
            job: self.job.clone(),
            sizes: Sizes {
                batches: shapes.iter().map(|shape| shape.batch).collect(),
                lengths: shapes.iter().filter_map(|shape| shape.length).collect(),
                ..self.sizes.clone()
            }
            .without_repeats(),
            max: None,
            suggest: false,
            guard: None,
            network: Policy::default(),
            trace: false,
            tf32: self.method.tf32,
        };
        let mut report = Report::new();
        fit.run(&mut None, &mut report, &mut |_| progress(Progress::Predicting))?;
        Ok(report.runs)
    }
}
