//! `plan --vary`: runs the program with each combination of values, and ranks those that fit.

use std::sync::Mutex;

use itertools::Itertools;
use vramscope_launch::{Error, Program, Progress, Result, Runner};
use vramscope_protocol::job::Axis;
use vramscope_report::{Bytes, EstimatedTiming, Plan, Rejected, Report, Run, Search, Verdict};

use super::{axis_called, filled, require_placeholder};
use crate::parallel;

const MAX_COMBINATIONS: usize = 1000;
const RAM_OF_A_RUN: Bytes = Bytes::gib(4);

/// A placeholder, and the values that it takes.
#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub values: Vec<String>,
}

/// A value for each variable, in order.
type Values<'a> = Vec<&'a str>;

pub fn vary_program(
    program: &Program,
    variables: &[Variable],
    report: &mut Report,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let combinations = combinations(program, variables)?;
    let mut runner = Runner::new(program, report)?;
    let names = || variables.iter().map(|variable| variable.name.as_str());
    let at = |values: &Values| filled(program, names().zip(values.iter().copied()));
    let (mut timed, mut failed): (Vec<_>, Vec<_>) = run_all(&combinations, variables, at, report, progress)?
        .into_iter()
        .partition(|(_, run)| run.verdict.finished() && run.estimated_timing.is_some());
    let ran = timed.len() + failed.len();

    let powers = (0..variables.len()).map(|index| power_of_work(index, &timed)).collect_vec();
    let work = |values: &Values| -> f64 {
        values.iter().zip(&powers).map(|(value, power)| number(value).unwrap_or(1.0).powi(*power)).product()
    };
    let pace = |(values, run): &(&Values, Run)| timing(run).time.seconds / work(values);
    timed.sort_by(|one, other| pace(one).total_cmp(&pace(other)));
    failed.sort_by_key(|(_, run)| run.verdict != Verdict::Oom);
    if let (true, Some((values, run))) = (timed.is_empty(), failed.first_mut()) {
        *run = runner.complete(&at(values), run.clone(), progress)?;
        report.runs.push(run.clone());
    }

    let gpu = program.gpu.map(|gpu| gpu.card.id.clone()).unwrap_or_default();
    let count = program.cards();
    let named =
        |values: &Values| names().zip(values).map(|(name, value)| (name.into(), (*value).into())).collect();
    let first_work = timed.first().map_or(1.0, |(values, _)| work(values));
    let mut plans: Vec<Plan> = Vec::new();
    for (values, run) in timed {
        let (step, work) = (timing(&run).time, work(values) / first_work);
        plans.push(Plan {
            gpu: gpu.clone(),
            count,
            values: named(values),
            spare: run.spare(),
            step,
            work: powers.iter().any(|power| *power != 0).then_some(work),
            tied: plans.first().is_some_and(|best| step.seconds / work <= best.step.high),
            ..Plan::default()
        });
        report.runs.push(runner.complete(&at(values), run, progress)?);
    }
    let if_slow = |plan: &Plan| plan.step.high / plan.work.unwrap_or(1.0);
    if let Some(sturdiest) = plans.iter_mut().min_by(|one, other| if_slow(one).total_cmp(&if_slow(other))) {
        sturdiest.best_if_slow = true;
    }
    let rejected = |(values, run): &(&Values, Run)| Rejected {
        gpu: gpu.clone(),
        count,
        values: named(values),
        ..Rejected::by(run)
    };
    report.search = Some(Search {
        varied: names().map(Into::into).collect(),
        candidates: combinations.len(),
        skipped: combinations.len() - ran,
        rejected: failed.iter().map(rejected).collect(),
        ..Search::default()
    });
    report.plans = Some(plans);
    Ok(())
}

/// Those with small batches and lengths come first.
fn combinations<'a>(program: &Program, variables: &'a [Variable]) -> Result<Vec<Values<'a>>> {
    variables.iter().try_for_each(|variable| require_placeholder(program, &variable.name))?;
    if let Some(name) = variables.iter().map(|variable| &variable.name).duplicates().next() {
        return Err(Error::Input(format!("--vary names {name} twice. Give all its values in one list")));
    }
    if variables.iter().map(|variable| variable.values.len()).fold(1, usize::saturating_mul)
        > MAX_COMBINATIONS
    {
        return Err(Error::Input(format!(
            "a search has at most {MAX_COMBINATIONS} combinations. Give fewer values"
        )));
    }
    let size = |values: &Values| -> f64 {
        variables.iter().zip(values).filter_map(|(variable, value)| size(variable, value)).product()
    };
    let all =
        variables.iter().map(|variable| variable.values.iter().map(String::as_str)).multi_cartesian_product();
    Ok(all.sorted_by(|one, other| size(one).total_cmp(&size(other))).collect())
}

fn number(value: &str) -> Option<f64> {
    value.parse().ok().filter(|number: &f64| *number > 0.0 && number.is_finite())
}

/// The value, if more of it is sure to take more memory. A count of micro-batches and a global batch are not.
fn size(variable: &Variable, value: &str) -> Option<f64> {
    let name = variable.name.to_lowercase();
    let is_a_count = ["batches", "global", "total", "num", "parallel"].iter().any(|word| name.contains(word));
    matches!(axis_called(&name), Some(Axis::Batch | Axis::Length))
        .then(|| number(value))
        .flatten()
        .filter(|_| !is_a_count)
}

/// Runs them side by side. It leaves out those that were interrupted, and those that are larger than one that ran out.
fn run_all<'a, 'b>(
    combinations: &'a [Values<'b>],
    variables: &[Variable],
    at: impl Fn(&Values) -> Program + Sync,
    report: &mut Report,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<(&'a Values<'b>, Run)>> {
    let is_larger = |large: &Values, small: &Values| {
        let each = variables.iter().zip(large.iter().zip(small));
        large != small
            && each.into_iter().all(|(it, (large, small))| {
                large == small || size(it, large).zip(size(it, small)).is_some_and(|(a, b)| a > b)
            })
    };
    let ran_out = Mutex::new(Vec::<Values>::new());
    let cannot_fit =
        |values: &Values| ran_out.lock().is_ok_and(|all| all.iter().any(|small| is_larger(values, small)));
    let run = |values: &Values<'b>| {
        let (program, mut setup) = (at(values), Report::new());
        if cannot_fit(values) {
            return Ok(None);
        }
        let mut runner = Runner::new(&program, &mut setup)?;
        let Some(mut run) = runner.run_hidden(&program, &mut setup)? else { return Ok(None) };
        runner.contacts.describe(&mut run);
        if let (Verdict::Oom, Ok(mut all)) = (run.verdict, ran_out.lock()) {
            all.push(values.clone());
        }
        Ok(Some((run, setup)))
    };
    let total = combinations.len();
    progress(Progress::Cells { done: 0, total });
    let threads = parallel::slots(RAM_OF_A_RUN);
    let results =
        parallel::side_by_side(combinations, threads, run, |done| progress(Progress::Cells { done, total }));

    let mut runs = Vec::new();
    for (values, result) in combinations.iter().zip(results) {
        let result = match result {
            Err(Error::Interrupted) => None,
            Ok(Some((first, _))) if threads > 1 && may_have_collided(&first) => run(values)?,
            other => other?,
        };
        // Which runs were spared depends on the number of cores, and the report should not.
        if let Some((run, setup)) = result.filter(|_| !cannot_fit(values)) {
            report.versions.extend(setup.versions);
            report.allocator_settings = report.allocator_settings.take().or(setup.allocator_settings);
            runs.push((values, run));
        }
    }
    Ok(runs)
}

/// Whether it may have failed because another run had its port, or the host's RAM.
fn may_have_collided(run: &Run) -> bool {
    let wanted_a_port = run.error.as_ref().is_some_and(|error| error.contains("already in use"));
    wanted_a_port || (run.verdict == Verdict::Unknown && run.exit_code == Some(128 + 9))
}

fn timing(run: &Run) -> &EstimatedTiming {
    run.estimated_timing.as_ref().expect("only timed runs are ranked")
}

/// 1 if a card's arithmetic in a step grows in proportion to this variable, as with a batch that is not accumulated
/// to a fixed total, and -1 if it shrinks so. Otherwise it is 0.
fn power_of_work(index: usize, timed: &[(&Values, Run)]) -> i32 {
    let arithmetic = |run: &Run| timing(run).peak_flops_share * timing(run).time.seconds;
    let power = |((one, one_run), (other, other_run)): (&(&Values, Run), &(&Values, Run))| {
        let others_agree = (0..one.len()).all(|each| each == index || one[each] == other[each]);
        let ratio = (number(one[index])? / number(other[index])?).ln();
        others_agree.then(|| (arithmetic(one_run) / arithmetic(other_run)).ln() / ratio)
    };
    let powers = timed.iter().tuple_combinations().filter_map(power).sorted_by(f64::total_cmp).collect_vec();
    match powers.get(powers.len() / 2) {
        Some(0.8..1.25) => 1,
        Some(-1.25..-0.8) => -1,
        _ => 0,
    }
}
