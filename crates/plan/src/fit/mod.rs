//! Runs a model's workload on virtual cards: over sizes of input, or in search of the largest.

mod bounds;
mod plans;
mod pool;
mod rates;
mod recipe;
mod remedies;
mod suggest;
mod worker;

use std::path::PathBuf;

use itertools::iproduct;
use vramscope_gpus::VirtualGpu;
use vramscope_guard::Policy;
use vramscope_judge::{caveat_of, find_needs, stand_for_ranks, tidy_caveats};
use vramscope_launch::{Progress, Result, guard};
use vramscope_protocol::{
    fact::Fact,
    job::{Axis, Choice, Job, Resolved},
    worker::Request,
};
use vramscope_report::{Gpu, Guard, Maximum, Media, Report, Run, Verdict};

pub use self::{plans::Planner, worker::IdleWorker};
use self::{
    pool::{Cell, Order, WorkerPool},
    worker::Settings,
};
use crate::{
    job::Prepared,
    search::{self, Attempt, Search},
    sizes::{self, Shape, Sizes},
};

pub struct Fit {
    pub python: PathBuf,
    /// There is at least one. The job says how many there are of each.
    pub gpus: Vec<VirtualGpu>,
    pub job: Job,
    pub sizes: Sizes,
    /// Search along this axis, starting from the size that is given for it.
    pub max: Option<Axis>,
    /// If nothing fits, look for changes that do.
    pub suggest: bool,
    /// The file guard for a model's own code. With none, the best that the system offers.
    pub guard: Option<Guard>,
    pub network: Policy,
    /// Keep the estimated timeline of each run.
    pub trace: bool,
    /// Let float32 matrix products use TensorFloat-32.
    pub tf32: bool,
}

impl Fit {
    /// Adds the runs to `report`. After an interruption it holds the cells that were finished.
    ///
    /// It takes the `idle` worker if that suits, and may leave one there.
    pub fn run(
        &self,
        idle: &mut Option<IdleWorker>,
        report: &mut Report,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        self.with_worker(idle, report, progress, |prepared, pool, report| {
            let cells = self.cells(prepared, report)?;
            let mut results = match self.max {
                Some(axis) => self.search(axis, &cells, prepared, pool, report)?,
                None => sweep(cells, &prepared.resolved, pool)?,
            };
            add_needs(&mut results, pool)?;
            let nothing_fits = results.iter().all(|(_, run)| run.verdict == Verdict::Oom);
            if let Some((cell, run)) = results.iter_mut().min_by_key(|(_, run)| run.needed_at_least)
                && self.suggest
                && self.gpus.len() == 1
                && nothing_fits
            {
                suggest::add(cell, run, &prepared.resolved, pool)?;
            }
            results.iter_mut().for_each(|(cell, run)| run.gpu = self.one_of_several(cell.gpu));
            Ok(results)
        })
    }

    /// Builds the model, has `ask` run cells of it, and adds the runs that it gives to `report`.
    fn with_worker(
        &self,
        idle: &mut Option<IdleWorker>,
        report: &mut Report,
        progress: &mut dyn FnMut(Progress),
        ask: impl FnOnce(&Prepared, &mut WorkerPool, &mut Report) -> Result<Vec<(Cell, Run)>>,
    ) -> Result<()> {
        // transformers itself writes only to the download cache. A model's own code could write anywhere.
        let mut guard = Guard::None;
        if self.job.trust_remote_code {
            guard = guard::choose(self.guard)?;
            guard::check_network(&self.network)?;
        }
        report.gpu = (self.gpus.len() == 1).then(|| self.describe(self.gpus[0]));
        report.guard = Some(guard);

        progress(Progress::Starting);
        let machine = self.cell(self.gpus[0], Shape { batch: 1, length: None }, self.job.media).machine();
        let settings = Settings {
            python: self.python.clone(),
            guard,
            network: self.network.clone(),
            trace: self.trace,
            tf32: self.tf32,
            allocator: self.job.alloc_conf.clone(),
        };
        let lacks_bfloat16 = !self.gpus.iter().any(|gpu| gpu.card.has_bfloat16());
        let job = recipe::with_defaults(&Job { lacks_bfloat16, ..self.job.clone() });
        let environment = machine.to_env().map(|(name, value)| (name.into(), value)).into();
        let build = Request::Build { packages: job.packages(), job, environment };
        let (worker, resolved) = settings.set_up(idle.take(), machine, &build)?;
        let prepared = Prepared { job: &self.job, resolved };
        prepared.describe(report);
        if let Some(workload) = &mut report.workload {
            let varying = Axis::ALL.iter().copied().filter(|axis| self.varies(*axis));
            workload.media = varying.fold(workload.media, sizes::without);
        }

        let mut pool = WorkerPool::new(worker, progress, prepared.resolved.new_tokens.unwrap_or(0));
        let results = ask(&prepared, &mut pool, report)?;

        report.versions.extend(pool.setup.versions);
        report.allocator_settings = pool.setup.allocator_settings;
        // All cells share one worker, and so one guard.
        let mut guarded = Run::default();
        let mut worker = pool.worker;
        let contacts = if self.job.trust_remote_code || worker.is_interrupted() {
            worker.finish(&mut guarded)?
        } else {
            idle.insert(IdleWorker { worker, settings }).worker.rest()?
        };
        for (cell, mut run) in results {
            contacts.describe(&mut run);
            run.caveats.extend_from_slice(&guarded.caveats);
            run.media = self.own_sizes(cell.job.media);
            run.caveats.extend(prepared.caveats(cell.shape.length));
            if cell.job.dtype != self.job.dtype {
                run.caveats.push(caveat_of(&Fact::Float16ForBfloat16));
            }
            if cell.job.has_ranks() {
                stand_for_ranks(&mut run, cell.job.cards);
            }
            rates::add_rates(&cell, &mut run, &prepared.resolved);
            tidy_caveats(&mut run.caveats);
            report.runs.push(run);
        }
        Ok(())
    }

    fn cell(&self, gpu: VirtualGpu, shape: Shape, media: Media) -> Cell {
        Cell { job: Job { media, lacks_bfloat16: !gpu.card.has_bfloat16(), ..self.job.clone() }, shape, gpu }
    }

    fn varies(&self, axis: Axis) -> bool {
        self.sizes.given(axis) > 1 || Some(axis) == self.max
    }

    /// The sizes of a cell that are not the same in every cell.
    fn own_sizes(&self, media: Media) -> Media {
        Axis::ALL.iter().copied().filter(|axis| !self.varies(*axis)).fold(media, sizes::without)
    }

    fn describe(&self, gpu: VirtualGpu) -> Gpu {
        Gpu { count: self.job.cards, ..gpu.describe() }
    }

    fn one_of_several(&self, gpu: VirtualGpu) -> Option<Gpu> {
        (self.gpus.len() > 1).then(|| self.describe(gpu))
    }

    /// The cells to run; for a search, those to start from.
    fn cells(&self, prepared: &Prepared, report: &mut Report) -> Result<Vec<Cell>> {
        let defaults = Sizes { batches: vec![1], lengths: vec![512], ..Sizes::default() };
        let mut given = self.sizes.clone();
        if let Some(axis) = self.max {
            prepared.check(axis, &format!("--max {}", axis.name()))?;
            given.narrow(axis);
        }
        let shapes = prepared.shapes(&given, defaults, report)?;
        let cells = iproduct!(&self.gpus, given.media(), shapes);
        let mut cells = Vec::from_iter(cells.map(|(gpu, media, shape)| self.cell(*gpu, shape, media)));
        // Cards are compared as each would be used. Training in float16 would also need its loss scaled.
        let may_change = self.gpus.len() > 1 && self.job.dtype.is_none() && !self.job.trains();
        if may_change && prepared.resolved.dtype == "bfloat16" {
            cells
                .iter_mut()
                .filter(|it| it.job.lacks_bfloat16)
                .for_each(|it| it.job.dtype = Some("float16".into()));
        }
        Ok(cells)
    }

    /// Searches from each of `starts`, all side by side.
    fn search(
        &self,
        axis: Axis,
        starts: &[Cell],
        prepared: &Prepared,
        pool: &mut WorkerPool,
        report: &mut Report,
    ) -> Result<Vec<(Cell, Run)>> {
        // The search counts positions on the scale, and knows nothing of its steps.
        let Some(scale) = prepared.resolved.scale(axis) else { return Ok(Vec::new()) };
        let at = |start: &Cell, position, gpu| {
            let mut cell = Cell { gpu, ..start.clone() };
            sizes::resize(scale, scale.value(position), &mut cell.shape, &mut cell.job.media);
            cell
        };
        let begin = |start: &Cell| {
            let first = sizes::along(axis, start.shape, prepared.resolved.media);
            let first = first.map_or(1, |value| scale.position(value));
            // An image's memory grows with the square of its side, or faster.
            let second = first * if axis == Axis::Size { 2 } else { 8 };
            let limit = scale.most.map_or(search::LIMIT, |most| scale.position(most));
            let share = self.job.memory_fraction.unwrap_or(1.0);
            Search::new(start.gpu, share, [first, second], limit)
        };
        let mut searches: Vec<_> = starts.iter().map(begin).collect();
        while !pool.is_interrupted() {
            let asked = searches.iter_mut().enumerate();
            let attempts: Vec<_> = asked
                .flat_map(|(index, search)| search.next().into_iter().map(move |each| (index, each)))
                .collect();
            let Some(value) = attempts.first().map(|(_, each)| scale.value(each.value)) else { break };
            let order = |&(index, attempt): &(usize, Attempt)| {
                let cell = at(&starts[index], attempt.value, attempt.gpu);
                Order { if_out_of_memory: attempt.may_be_shown.then(|| cell.without_limit()), cell }
            };
            let runs = pool.run(&Vec::from_iter(attempts.iter().map(order)), |_| Progress::Trying(value))?;
            for ((index, attempt), run) in attempts.into_iter().zip(runs) {
                run.into_iter().for_each(|run| searches[index].record(attempt, run));
            }
        }

        let mut results = Vec::new();
        for (start, search) in starts.iter().zip(searches) {
            let (maximum, runs) = search.finish(axis.name());
            report.maxima.push(Maximum {
                gpu: self.one_of_several(start.gpu),
                batch: (axis != Axis::Batch).then_some(start.shape.batch),
                length: start.shape.length.filter(|_| axis != Axis::Length),
                media: sizes::without(self.own_sizes(start.job.media), axis),
                largest: scale.value(maximum.largest),
                next: Some(scale.value(maximum.largest + 1)).filter(|_| (scale.least, scale.step) != (1, 1)),
                failed_at: maximum.failed_at.map(|position| scale.value(position)),
                careful: maximum.careful.map(|position| scale.value(position)),
                ..maximum
            });
            results.extend(runs.into_iter().map(|(value, run)| (at(start, value, start.gpu), run)));
        }
        report.assumed.retain(|assumption| assumption.name != axis.flag());
        sizes::note_answer(axis, report);
        Ok(results)
    }
}

fn sweep(cells: Vec<Cell>, resolved: &Resolved, pool: &mut WorkerPool) -> Result<Vec<(Cell, Run)>> {
    let order = |cell: &Cell| Order { cell: cell.clone(), if_out_of_memory: Some(cell.without_limit()) };
    let mut orders: Vec<_> = cells.iter().map(order).collect();
    // A cell that is known not to fit starts its run with no limit at once.
    let too_large = cells.iter().filter(|cell| bounds::model(&cell.job, resolved) > bounds::room(cell));
    orders.extend(too_large.map(|cell| Order::of(cell.without_limit())));

    let total = cells.len();
    let activity = |done| if done < total { Progress::Cells { done, total } } else { Progress::FindingNeed };
    let runs = pool.run(&orders, activity)?;
    let or_unfinished = |(cell, run): (Cell, Option<Run>)| {
        let Shape { batch, length } = cell.shape;
        (cell, run.unwrap_or(Run { batch: Some(batch), length, ..Run::interrupted() }))
    };
    Ok(cells.into_iter().zip(runs).map(or_unfinished).collect())
}

fn add_needs(results: &mut [(Cell, Run)], pool: &mut WorkerPool) -> Result<()> {
    let mut unlimited = Vec::new();
    find_needs(results, |cells| {
        let orders: Vec<_> = cells.iter().map(|cell| Order::of(cell.without_limit())).collect();
        unlimited = pool.run(&orders, |_| Progress::FindingNeed)?;
        Ok(unlimited.clone())
    })?;
    // The model may not even have loaded on the true card.
    let ran_out = results.iter_mut().map(|(_, run)| run).filter(|run| run.verdict == Verdict::Oom);
    for (run, unlimited) in ran_out.zip(&unlimited) {
        for (device, whole) in run.devices.iter_mut().zip(unlimited.iter().flat_map(|run| &run.devices)) {
            device.load_allocated = whole.load_allocated;
        }
    }
    Ok(())
}
