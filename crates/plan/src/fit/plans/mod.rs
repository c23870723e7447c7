//! `plan MODEL`: searches for the cheapest ways to train a model.

mod guess;
mod layouts;
mod space;

use std::collections::HashMap;

use itertools::Itertools;
use vramscope_cost::Model;
use vramscope_launch::{Error, Progress, Result};
use vramscope_protocol::job::{Job, Resolved};
use vramscope_report::{Assumption, Dollars, Goal, Gpu, Plan, Rejected, Report, Run, Search, Verdict};

use self::space::{Candidate, Space, by_rank};
use super::{
    Fit, IdleWorker, add_needs,
    pool::{Cell, Order, WorkerPool},
    recipe, remedies,
};
use crate::sizes::Shape;

pub struct Planner {
    /// Its job is for one card, and has a trainer.
    pub fit: Fit,
    pub goal: Goal,
    /// The numbers of cards to try. With none, it tries all that can be rented.
    pub counts: Vec<u32>,
    /// For an hour of one card, by its id. There is one for every card, or for none.
    pub prices: HashMap<String, f64>,
    /// Run every layout, however it promises to do.
    pub tries_all: bool,
}

impl Planner {
    pub fn run(
        mut self,
        idle: &mut Option<IdleWorker>,
        report: &mut Report,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let mut settings = remedies::allocator_settings(&self.fit.job);
        if settings.is_empty() && self.fit.job.alloc_conf.is_none() {
            settings = remedies::EXPANDABLE.into();
            report.assumed.push(Assumption::new("--alloc-conf", &settings, "it lets more layouts fit"));
        }
        self.fit.job.alloc_conf = Some(settings);
        self.fit.with_worker(idle, report, progress, |prepared, pool, report| {
            let mut space = self.space(&prepared.resolved)?;
            self.explore(&mut space, pool)?;
            report.gpu = None;
            self.conclude(&space, pool, report)
        })
    }

    fn space(&self, resolved: &Resolved) -> Result<Space> {
        let Some(decoder) = &resolved.decoder else {
            return Err(Error::Input(format!(
                "{} does not predict the next token. Add --task causal if it has a language model, or plan your \
                 own program with --vary",
                resolved.class_name
            )));
        };
        let mut candidates = Vec::new();
        for gpu in &self.fit.gpus {
            let base = self.fit.cell(*gpu, Shape { batch: 1, length: None }, self.fit.job.media);
            let counts =
                if self.counts.is_empty() { layouts::usual_counts(&base) } else { self.counts.clone() };
            let (model, price) = (Model::in_cluster(gpu.card, gpu.cluster), self.prices.get(&gpu.card.id));
            for cell in counts.iter().flat_map(|cards| layouts::all(&base, *cards, self.goal, resolved)) {
                let rate = price.unwrap_or(&1.0) * f64::from(cell.job.cards);
                candidates.push(Candidate {
                    guess: guess::of(&cell, resolved, decoder, &model),
                    cell,
                    rate,
                    run: None,
                });
            }
        }
        if candidates.is_empty() {
            return Err(Error::Input(format!(
                "{} cards cannot share a batch of {} evenly. Change --count or --global-batch",
                self.counts.iter().join(" or "),
                self.goal.global_batch
            )));
        }
        Ok(Space { goal: self.goal, candidates })
    }

    /// It asks for one run at a time, so its answer does not depend on the number of cores.
    fn explore(&self, space: &mut Space, pool: &mut WorkerPool) -> Result<()> {
        loop {
            let mut wanted = space.wanted();
            if self.tries_all {
                wanted = space.candidates.iter().positions(|candidate| candidate.run.is_none()).collect();
            } else if wanted.is_empty() && space.ran().next().is_none() {
                // Nothing is refused on a guess alone.
                wanted
                    .extend(space.candidates.iter().position_min_by(|a, b| excess(a).total_cmp(&excess(b))));
            }
            let Some(&next) = wanted.first() else { break };
            pool.expected = space.expected(&wanted);
            let progress = Progress::Planning { ran: space.ran().count(), fit: space.plans().len() };
            let order = Order::of(space.candidates[next].cell.clone());
            let Some(Some(run)) = pool.run(&[order], |_| progress)?.pop() else { break };
            let Candidate { cell, guess, run: result, .. } = &mut space.candidates[next];
            let (seconds, device) = (run.estimated_timing.as_ref().map(|it| it.time.seconds), run.fullest());
            log::info!(
                "{} × {}, {:?}: {}, {seconds:?} s for a guess of {}, {:?} bytes for a guess of {}",
                cell.job.cards,
                cell.gpu.card.id,
                layouts::describe(cell),
                run.verdict.name(),
                guess.seconds,
                device.map(|device| device.least_needed().0),
                guess.bytes,
            );
            *result = Some(run);
        }
        pool.expected.clear();
        Ok(())
    }

    /// Writes the plans in the report, and gives the runs that go with them.
    fn conclude(
        &self,
        space: &Space,
        pool: &mut WorkerPool,
        report: &mut Report,
    ) -> Result<Vec<(Cell, Run)>> {
        let mut ranked = space.plans();
        let is_late = ranked.first().is_some_and(|(_, rank)| rank.0 > 0.0);
        ranked.truncate(ranked.iter().take_while(|(_, rank)| rank.0 == 0.0).count().max(1));
        let shown = ranked.into_iter().map(|(candidate, _)| candidate).collect_vec();
        let mut plans = shown.iter().map(|candidate| self.plan(candidate)).collect_vec();
        if let Some(best) = shown.first() {
            let highest = best.rate * plans[0].step.high;
            let if_slow =
                shown.iter().zip(&plans).map(|(candidate, plan)| space.rank(candidate, plan.step.high));
            let sturdiest = if_slow.position_min_by(by_rank);
            for (index, (candidate, plan)) in shown.iter().zip(&mut plans).enumerate() {
                plan.tied = index > 0 && candidate.rate * plan.step.seconds <= highest;
                plan.best_if_slow = Some(index) == sturdiest;
            }
        }

        let failed = space.ran().filter(|candidate| candidate.step().is_none());
        let with_run = |candidate: &Candidate| Some((candidate.cell.clone(), candidate.run.clone()?));
        let nearness = |candidate: &Candidate| {
            let verdict = candidate.run.as_ref().map(|run| run.verdict);
            (
                f64::from(
                    u8::from(verdict != Some(Verdict::Tight)) + u8::from(verdict == Some(Verdict::Unknown)),
                ),
                excess(candidate),
            )
        };
        let mut failed =
            failed.sorted_by(|a, b| by_rank(&nearness(a), &nearness(b))).filter_map(with_run).collect_vec();
        let mut results = shown.into_iter().filter_map(with_run).collect_vec();
        if let (true, Some(nearest)) = (results.is_empty(), failed.get_mut(..1)) {
            add_needs(nearest, pool)?;
            results = nearest.to_vec();
        }
        let rejected = |(cell, run): &(Cell, Run)| Rejected {
            gpu: cell.gpu.card.id.clone(),
            count: cell.job.cards,
            layout: Some(layouts::describe(cell)),
            ..Rejected::by(run)
        };
        report.search = Some(Search {
            goal: Some(self.goal),
            varied: Vec::new(),
            candidates: space.candidates.len(),
            skipped: space.candidates.len() - space.ran().count(),
            nearest: plans.pop_if(|_| is_late),
            rejected: failed.iter().map(rejected).collect(),
        });
        report.plans = Some(plans);
        for (cell, run) in &mut results {
            run.gpu = Some(Gpu { count: cell.job.cards, ..cell.gpu.describe() });
        }
        Ok(results)
    }

    fn plan(&self, candidate: &Candidate) -> Plan {
        let (cell, step, steps) = (&candidate.cell, candidate.step().unwrap_or_default(), self.goal.steps());
        let (Job { cards, .. }, total) = (&cell.job, step.times(steps as f64));
        Plan {
            gpu: cell.gpu.card.id.clone(),
            count: *cards,
            flags: layouts::flags(cell),
            layout: Some(layouts::describe(cell)),
            spare: candidate.run.as_ref().and_then(Run::spare),
            step,
            total: Some(total),
            dollars: (!self.prices.is_empty()).then(|| Dollars::of(total, candidate.rate)),
            recipe: recipe::of(cell, Some(steps)),
            ..Plan::default()
        }
    }
}

/// Its guess of memory, over its card's.
fn excess(candidate: &Candidate) -> f64 {
    candidate.guess.bytes / candidate.cell.gpu.capacity.0 as f64
}
