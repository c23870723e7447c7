//! Chooses which layout to run next, from the guesses and from the runs so far.

use itertools::Itertools;
use vramscope_report::{Estimate, Goal, Run, Strategy, Verdict};

use super::guess::Guess;
use crate::fit::pool::Cell;

/// So many plans are looked for, on as many kinds of card, even once the best is known.
const ENOUGH_PLANS: usize = 3;
/// At first, a layout is run if its guess is within this share of the best plan.
const DOUBT: f64 = 0.1;
/// The doubt falls with each run. After this many, a layout has to promise more than the best plan.
const PATIENCE: f64 = 14.0;
/// It never has to promise a larger gain than this.
const LEAST_GAIN: f64 = 0.03;

pub struct Candidate {
    pub cell: Cell,
    pub guess: Guess,
    /// What all its cards cost for an hour; with no prices, their number.
    pub rate: f64,
    pub run: Option<Run>,
}

impl Candidate {
    /// The time of a step, if it was run and plainly fits.
    pub fn step(&self) -> Option<Estimate> {
        let run = self.run.as_ref().filter(|run| run.verdict == Verdict::Fits)?;
        Some(run.estimated_timing.as_ref()?.time)
    }

    /// Layouts of one kind run the same code, so their guesses are wrong in the same way.
    fn kind(&self) -> (Option<Strategy>, [Option<u32>; 2], bool, bool) {
        let (job, mesh) = (&self.cell.job, self.cell.job.mesh);
        let has_shards = job.cards > mesh.cards();
        (job.strategy, [mesh.tensor_parallel, mesh.context_parallel], job.checkpointing, has_shards)
    }

    fn shares_card_with(&self, other: &Self) -> bool {
        self.cell.gpu == other.cell.gpu
    }

    /// Whether its run shows that the other cannot be a plan.
    fn rules_out(&self, other: &Self) -> bool {
        let Some(run) = &self.run else { return false };
        if run.verdict == Verdict::Unknown || run.is_in_doubt() {
            let code = |each: &Self| (each.kind().0, each.kind().1.map(|size| size.is_some()));
            return self.shares_card_with(other) && code(self) == code(other);
        }
        let needed = match run.fullest().filter(|_| run.verdict == Verdict::Fits) {
            Some(device) => device.least_needed().0,
            None => self.cell.gpu.capacity.0 + 1,
        };
        // What the guess missed does not shrink with a larger batch.
        let is_alike = self.kind() == other.kind()
            && self.cell.shape.batch <= other.cell.shape.batch
            && self.cell.job.accumulate.is_some() == other.cell.job.accumulate.is_some();
        is_alike && needed as f64 + (other.guess.bytes - self.guess.bytes) > other.cell.gpu.capacity.0 as f64
    }
}

/// Lower is better: how long it takes if that is too long, and then what it costs.
pub type Rank = (f64, f64);

pub fn by_rank(one: &Rank, other: &Rank) -> std::cmp::Ordering {
    one.0.total_cmp(&other.0).then(one.1.total_cmp(&other.1))
}

pub struct Space {
    pub goal: Goal,
    pub candidates: Vec<Candidate>,
}

impl Space {
    pub fn rank(&self, candidate: &Candidate, step: f64) -> Rank {
        let total = step * self.goal.steps() as f64;
        (if self.goal.within.is_some_and(|limit| total > limit) { total } else { 0.0 }, step * candidate.rate)
    }

    /// Those that were run and fit, the best first.
    pub fn plans(&self) -> Vec<(&Candidate, Rank)> {
        let ranked = self.candidates.iter().filter_map(|it| Some((it, self.rank(it, it.step()?.seconds))));
        ranked.sorted_by(|one, other| by_rank(&one.1, &other.1)).collect()
    }

    pub fn ran(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(|candidate| candidate.run.is_some())
    }

    /// The indices of those that are worth running, in order.
    pub fn wanted(&self) -> Vec<usize> {
        let (plans, ran) = (self.plans(), self.ran().collect_vec());
        let doubt = (DOUBT * (1.0 - ran.len() as f64 / PATIENCE)).max(-LEAST_GAIN);
        let may_fit = |candidate: &Candidate| {
            let room = candidate.cell.gpu.capacity.saturating_sub(candidate.cell.gpu.card.context());
            candidate.guess.bytes <= room.0 as f64 && !ran.iter().any(|each| each.rules_out(candidate))
        };
        let open = self.candidates.iter().enumerate().filter(|(_, it)| it.run.is_none() && may_fit(it));
        let mut open = open
            .map(|(index, it)| {
                (index, it, self.rank(it, it.guess.seconds * correction(it, &plans) * (1.0 - doubt)))
            })
            .collect_vec();
        open.sort_by(|one, other| by_rank(&one.2, &other.2));

        let in_time = plans.iter().filter(|(_, rank)| rank.0 == 0.0).map(|(plan, _)| *plan).collect_vec();
        let cards_with_plans = in_time.iter().unique_by(|plan| &plan.cell.gpu.card.id).count();
        let is_wanted = |candidate: &Candidate, rank: &Rank| {
            let best_of_card =
                plans.iter().find(|(plan, rank)| rank.0 == 0.0 && plan.shares_card_with(candidate));
            let has_new_card = best_of_card.is_none();
            // Cards are compared by their best plans.
            let betters_card =
                best_of_card.is_some_and(|(_, best)| rank.1 < (1.0 - doubt) * (1.0 - LEAST_GAIN) * best.1);
            let fills_list =
                in_time.len() < ENOUGH_PLANS || (has_new_card && cards_with_plans < ENOUGH_PLANS);
            plans.first().is_none_or(|(_, best)| by_rank(rank, best).is_lt())
                || (betters_card && rank.0 == 0.0)
                || (fills_list && rank.0 == 0.0 && doubt > -LEAST_GAIN)
                || (fills_list && rank.0 == 0.0 && !ran.iter().any(|each| each.shares_card_with(candidate)))
        };
        let mut wanted = open.iter().filter(|(_, it, rank)| is_wanted(it, rank)).map(|it| it.0).collect_vec();

        let cost_if_slow = |candidate: &Candidate| candidate.guess.slow_seconds * candidate.rate;
        let to_beat = in_time.iter().map(|plan| cost_if_slow(plan)).fold(f64::INFINITY, f64::min);
        let sturdy =
            open.iter().filter(|(_, it, rank)| rank.0 == 0.0 && cost_if_slow(it) < (1.0 - DOUBT) * to_beat);
        wanted.extend(
            sturdy.min_by(|one, other| cost_if_slow(one.1).total_cmp(&cost_if_slow(other.1))).map(|it| it.0),
        );
        wanted
    }

    /// What to run beside the first of `wanted`: those that its run will say the least about come first.
    pub fn expected(&self, wanted: &[usize]) -> Vec<Cell> {
        let all = wanted.iter().map(|index| &self.candidates[*index]).take(64);
        let diverse = all.clone().take(8).unique_by(|it| (it.kind(), &it.cell.gpu.card.id));
        diverse.chain(all).map(|candidate| candidate.cell.clone()).collect()
    }
}

/// The true time over the guess, as the most similar plans had it. Of several, it takes the most hopeful.
fn correction(candidate: &Candidate, plans: &[(&Candidate, Rank)]) -> f64 {
    let likeness = |plan: &Candidate| {
        let (one, other) = (&plan.cell, &candidate.cell);
        let is_kin = plan.kind() == candidate.kind();
        (is_kin, is_kin && plan.shares_card_with(candidate), is_kin && one.shape == other.shape)
    };
    let nearest = plans.iter().map(|(plan, _)| *plan).max_set_by_key(|plan| likeness(plan));
    let ratios = nearest.into_iter().filter_map(|plan| Some(plan.step()?.seconds / plan.guess.seconds));
    ratios.reduce(f64::min).unwrap_or(1.0)
}
