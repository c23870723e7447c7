//! What `plan` found: the plans, why the first wins, and what to paste.

use std::collections::BTreeMap;

use itertools::Itertools;
use vramscope_report::{
    Dollars, EstimatedTiming, Goal, Layout, Plan, Rejected, Report, Run, Search, Strategy, Verdict,
};

use super::{Block, time};
use crate::{
    headline::{self, Answer, Tone},
    table::{Columns, Table, row},
    text::{command, dollars, duration, estimate, list, rate, thousands},
};

/// The most plans for a model that are shown, beside the best of each card and the best on a slow network.
const MAX_PLANS: usize = 5;
const MAX_REJECTED: usize = 8;
/// A smaller difference in a share of the time explains nothing.
const NOTABLE_SHARE: f64 = 0.005;
/// A plan that takes more than this share of the best one's cost is no reason to choose otherwise.
const NOTABLE_GAIN: f64 = 0.98;
/// No reading of a real card was this many times an unsure estimate.
const WORST_UNSURE: f64 = 2.5;

/// A plan, with its place in the ranking and its run.
#[derive(Clone, Copy)]
struct Ranked<'a> {
    number: usize,
    plan: &'a Plan,
    run: &'a Run,
    timing: &'a EstimatedTiming,
}

fn ranked<'a>(report: &'a Report, search: &'a Search) -> Vec<Ranked<'a>> {
    let plans = report.plans.iter().flatten().chain(&search.nearest).zip(&report.runs).zip(1..);
    plans
        .filter_map(|((plan, run), number)| {
            Some(Ranked { number, plan, run, timing: run.estimated_timing.as_ref()? })
        })
        .collect()
}

impl Ranked<'_> {
    /// What it is ranked by.
    fn score(self) -> f64 {
        let Plan { dollars, total, step, work, count, .. } = *self.plan;
        let card_seconds = total.map(|total| total.seconds * f64::from(count));
        dollars.map(|it| it.likely).or(card_seconds).unwrap_or(step.seconds / work.unwrap_or(1.0))
    }

    fn total(self) -> Option<String> {
        let total = self.plan.total?;
        Some(if self.timing.at_least { format!("at least {}", duration(total.low)) } else { estimate(total) })
    }

    fn cost(self) -> Option<String> {
        self.plan.dollars.map(|Dollars { likely, .. }| time::money(likely, self.timing))
    }

    fn card_hours(self) -> Option<String> {
        let hours = self
            .plan
            .total
            .filter(|_| self.plan.dollars.is_none())?
            .times(f64::from(self.plan.count) / 3600.0);
        Some(format!("{} ({} to {})", rate(hours.seconds), rate(hours.low), rate(hours.high)))
    }

    fn share(self, seconds: f64) -> f64 {
        seconds / self.timing.time.seconds
    }

    fn waits(self) -> f64 {
        self.share(self.timing.exposed_communication_seconds)
    }

    fn bubble(self) -> f64 {
        self.share(self.timing.stages.first().map_or(0.0, |stage| stage.idle_seconds))
    }

    fn is_on_a_network(self) -> bool {
        self.timing.wiring.is_some_and(|wiring| wiring.machines > 1)
    }
}

/// Such as `FSDP × TP 2`.
fn sharing(layout: Layout, cards: u32) -> String {
    let Layout { strategy, mesh, .. } = layout;
    let base = match strategy {
        Some(Strategy::Ddp) => Some("DDP".into()),
        Some(_) if mesh.is_plain() => Some("FSDP".into()),
        Some(_) => (cards > mesh.cards()).then(|| format!("FSDP {}", cards / mesh.cards())),
        None => Some("one card".into()),
    };
    let others = [
        mesh.tensor_parallel.map(|size| format!("TP {size}")),
        mesh.context_parallel.map(|size| format!("CP {size}")),
        mesh.replicas.map(|count| format!("{count} replicas")),
    ];
    base.into_iter().chain(others.into_iter().flatten()).join(" × ")
}

/// A layout on its cards, or the values of a command.
fn name(
    search: &Search,
    (gpu, count): (&str, u32),
    layout: Option<Layout>,
    values: &BTreeMap<String, String>,
) -> String {
    let Some(layout) = layout else {
        return search
            .varied
            .iter()
            .filter_map(|name| Some(format!("{name}={}", values.get(name)?)))
            .join(" ");
    };
    let sharing = layout.strategy.map(|_| format!("{}, ", sharing(layout, count))).unwrap_or_default();
    let checkpointing = if layout.checkpointing { " and checkpointing" } else { "" };
    format!("{count} × {gpu} with {sharing}a micro-batch of {}{checkpointing}", layout.batch)
}

fn name_of_rejected(search: &Search, each: &Rejected) -> String {
    name(search, (&each.gpu, each.count), each.layout, &each.values)
}

pub fn answers(report: &Report, search: &Search) -> Vec<Answer> {
    let Some(&best) = ranked(report, search).first() else { return vec![for_no_plan(report, search)] };
    let plan = best.plan;
    let which = name(search, (&plan.gpu, plan.count), plan.layout, &plan.values);
    let (Some(total), Some(Goal { within, .. })) = (best.total(), search.goal) else {
        let (tone, doubt) = if best.run.verdict == Verdict::Fits {
            (Tone::Good, "")
        } else {
            (Tone::Doubtful, ", but it is tight")
        };
        return vec![(
            tone,
            format!("The fastest is {which}, at {} a step{doubt}.", time::time(best.timing)),
        )];
    };
    let cost = best.cost().or(best.card_hours().map(|hours| hours + " card-hours")).unwrap_or_default();
    let figures = format!("{which}. It takes {total}, and {cost}.");
    match (within.map(duration), &search.nearest) {
        (Some(limit), Some(_)) => {
            vec![(Tone::Bad, format!("Nothing ends within {limit}. The nearest is {figures}"))]
        }
        (Some(limit), None) => [(Tone::Good, format!("The cheapest within {limit} is {figures}"))]
            .into_iter()
            .chain(lateness(best, within).map(|words| (Tone::Doubtful, words.into())))
            .collect(),
        (None, _) => vec![(Tone::Good, format!("The cheapest is {figures}"))],
    }
}

fn lateness(best: Ranked, deadline: Option<f64>) -> Option<&'static str> {
    let (total, deadline) = best.plan.total.zip(deadline)?;
    if total.high > deadline {
        return Some("The high end of its range misses the deadline.");
    }
    let may_be_late = !best.timing.doubts.is_empty() && WORST_UNSURE * total.seconds > deadline;
    may_be_late.then_some("Its time is unsure, so it may miss the deadline.")
}

fn for_no_plan(report: &Report, search: &Search) -> Answer {
    let (Some(nearest), Some(run)) = (search.rejected.first(), report.runs.first()) else {
        return (Tone::Doubtful, "No run had ended.".into());
    };
    let which = name_of_rejected(search, nearest);
    match nearest.verdict {
        Verdict::Unknown => {
            (Tone::Doubtful, format!("Every run failed. With {which}: {}.", headline::error(run)))
        }
        Verdict::Oom => {
            let room =
                run.fullest().and_then(|device| device.capacity).map(|all| format!(" of a card's {all}"));
            let need = nearest
                .needed_at_least
                .map(|need| format!(", which needs at least {need}{}", room.unwrap_or_default()));
            let advice = if search.goal.is_some() {
                " Try more or larger cards, --lora 16, or a shorter --length."
            } else {
                ""
            };
            (Tone::Bad, format!("Nothing fits. The nearest is {which}{}.{advice}", need.unwrap_or_default()))
        }
        Verdict::Tight | Verdict::Fits => {
            (Tone::Doubtful, format!("Nothing is sure to fit. The nearest is {which}: {}.", outcome(nearest)))
        }
    }
}

fn outcome(rejected: &Rejected) -> String {
    let error = rejected.error.as_deref().map(|error| error.trim_end_matches('.'));
    match (rejected.verdict, error) {
        (Verdict::Oom, _) => "out of memory".into(),
        (Verdict::Unknown, error) => format!("refused: {}", error.unwrap_or("it failed")),
        (Verdict::Tight, Some(doubt)) => doubt.into(),
        (Verdict::Tight, None) => "it is tight".into(),
        (Verdict::Fits, _) => "no step was timed".into(),
    }
}

pub fn blocks(report: &Report, search: &Search) -> Vec<Block> {
    let all = ranked(report, search);
    let is_first_of_card =
        |each: &Ranked| all.iter().position(|it| it.plan.gpu == each.plan.gpu) == Some(each.number - 1);
    let is_shown = |each: &Ranked| {
        search.goal.is_none() || each.number <= MAX_PLANS || each.plan.best_if_slow || is_first_of_card(each)
    };
    let shown = all.iter().copied().filter(is_shown).collect_vec();
    let mut blocks = vec![Block::Table(table(&shown, search))];
    if let [best, others @ ..] = &shown[..] {
        let reasons = [why(*best, others), ties(others), network(*best, others)];
        blocks.push(Block::Paragraph(reasons.into_iter().flatten().join(" ")));
        blocks.push(Block::Paragraph(time::limits(&[best.timing])));
    }
    // The layouts of a model that did not fit were the search's own idea.
    let is_notable = |each: &&Rejected| search.goal.is_none() || each.verdict == Verdict::Unknown;
    blocks.push(Block::Table(rejected(search, search.rejected.iter().filter(is_notable))));
    let (ran, fit) = (search.candidates - search.skipped, all.len());
    let rest = match (search.skipped, report.interrupted, search.goal) {
        (0, ..) | (_, true, _) => "",
        (_, _, Some(_)) => {
            " By a formula that those runs corrected, the rest could not fit or could not win."
        }
        (_, _, None) => " The rest are larger than one that ran out of memory.",
    };
    let in_time = if search.goal.is_some_and(|goal| goal.within.is_some()) {
        String::new()
    } else {
        format!(", and {fit} fit")
    };
    blocks.push(Block::Paragraph(format!(
        "Of {} layouts, {ran} ran{in_time}.{rest}",
        thousands(search.candidates as u64)
    )));
    blocks.extend(
        shown
            .first()
            .filter(|_| search.nearest.is_none())
            .map(|best| to_paste(report, best.plan))
            .unwrap_or_default(),
    );
    blocks.retain(|block| !matches!(block, Block::Paragraph(text) if text.is_empty()));
    blocks
}

fn table(shown: &[Ranked], search: &Search) -> Table {
    let mut columns = Columns::of(shown.iter().copied())
        .add("", |it| Some(it.number))
        .add("cards", |it| it.plan.layout.map(|_| format!("{} × {}", it.plan.count, it.plan.gpu)))
        .add("layout", |it| Some(sharing(it.plan.layout?, it.plan.count)))
        .add("batch", |it| it.plan.layout.map(|layout| format!("{} × {}", layout.batch, layout.accumulate)))
        .add("checkpointing", |it| Some(if it.plan.layout?.checkpointing { "yes" } else { "no" }));
    for name in &search.varied {
        columns = columns.add(name, |it| it.plan.values.get(name));
    }
    let columns = columns
        .add("spare", |it| it.plan.spare)
        .add("step", |it| it.plan.total.is_none().then(|| time::time(it.timing)))
        .add("work", |it| it.plan.work.map(|work| format!("{}×", rate(work))))
        .add("a thousand steps", |it| {
            Some(time::money(
                it.timing.cost.filter(|_| it.plan.total.is_none())?.per_thousand_steps,
                it.timing,
            ))
        })
        .add("time", Ranked::total)
        .add("cost", Ranked::cost)
        .add("card-hours", Ranked::card_hours)
        .add("", |it| (it.run.verdict == Verdict::Tight).then_some("tight"))
        .add("", |it| (!it.timing.doubts.is_empty()).then_some(time::UNSURE));
    let title = match shown.iter().any(|it| it.plan.work.is_some()) {
        true => "Each was run. Their steps differ in size, so they are ranked by the time for the same work",
        false if search.goal.is_some() => {
            "Each was run, and fits. A batch is the sequences of a pass × the passes of a step"
        }
        false => "Each was run, and fits",
    };
    Table::of_columns(title, &columns.built, "")
}

/// Compares the best with the next, and with the best on each other card.
fn why(best: Ranked, others: &[Ranked]) -> Option<String> {
    let rivals = others.iter().unique_by(|it| &it.plan.gpu).take(2);
    let compare = |rival: &Ranked| {
        let margin = time::percent(rival.score() / best.score() - 1.0);
        let more = if best.plan.total.is_some() {
            format!("costs {margin} more")
        } else {
            format!("takes {margin} longer")
        };
        format!(
            "Plan {} {more}{}.",
            rival.number,
            cause(best, *rival).map(|cause| format!(": {cause}")).unwrap_or_default()
        )
    };
    Some(rivals.map(compare).join(" ")).filter(|text| !text.is_empty())
}

/// What accounts for the most of the difference.
fn cause(best: Ranked, rival: Ranked) -> Option<String> {
    let [used, by_rival] = [best, rival].map(|it| it.timing.peak_flops_share);
    if best.plan.gpu != rival.plan.gpu {
        let card_seconds = |it: Ranked| it.plan.step.seconds * f64::from(it.plan.count);
        let speed = rate(card_seconds(best) / card_seconds(rival));
        let price = |it: Ranked| Some(it.timing.cost?.per_hour / f64::from(it.plan.count));
        let price = price(rival)
            .zip(price(best))
            .map(|(own, other)| format!(", at {} times the price", rate(own / other)));
        return Some(format!(
            "each {} does {speed} times the work of one {}{}",
            rival.plan.gpu,
            best.plan.gpu,
            price.unwrap_or_default()
        ));
    }
    let against = |read: fn(Ranked) -> f64| {
        format!("{} of a step, against {}", time::percent(read(rival)), time::percent(read(best)))
    };
    let on_host = |it: Ranked| it.share(it.timing.time.seconds - it.timing.cuda_graph_seconds);
    let recomputes = |it: Ranked| it.plan.layout.is_some_and(|layout| layout.checkpointing);
    let causes = [
        (
            rival.waits() - best.waits(),
            format!("it waits for communication for {}", against(|it| it.waits())),
        ),
        (
            rival.bubble() - best.bubble(),
            format!("its busiest stage is idle for {}", against(|it| it.bubble())),
        ),
        (on_host(rival) - on_host(best), "its kernels are so short that the card waits for Python".into()),
        (
            if recomputes(rival) && !recomputes(best) { 0.25 } else { 0.0 },
            "checkpointing runs each layer forward twice".into(),
        ),
        (
            (1.0 - by_rival / used) / 3.0,
            format!(
                "it reaches {} of the card's peak FLOP/s, against {}",
                time::percent(by_rival),
                time::percent(used)
            ),
        ),
    ];
    let (share, words) = causes.into_iter().max_by(|one, other| one.0.total_cmp(&other.0))?;
    (share >= NOTABLE_SHARE).then_some(words)
}

fn ties(others: &[Ranked]) -> Option<String> {
    let tied = others.iter().filter(|it| it.plan.tied).map(|it| it.number.to_string()).collect_vec();
    let within = "within the range of the first";
    Some(match &tied[..] {
        [] => return others.first().map(|_| format!("No other plan is {within}.")),
        [only] => format!("Plan {only} is {within}, so a real run could rank them the other way."),
        [first, .., last] if tied.len() > 3 => {
            format!("Plans {first} to {last} are {within}, so a real run could rank them otherwise.")
        }
        _ => format!("Plans {} are {within}, so a real run could rank them otherwise.", list(&tied)),
    })
}

fn network(best: Ranked, others: &[Ranked]) -> Option<String> {
    if !best.is_on_a_network() {
        return others
            .iter()
            .any(|it| it.is_on_a_network())
            .then(|| "The first is on one machine, so no network can slow it.".into());
    }
    let at_worst = |it: Ranked| it.score() * it.plan.step.high / it.plan.step.seconds;
    Some(
        match others.iter().find(|it| it.plan.best_if_slow && at_worst(**it) < NOTABLE_GAIN * at_worst(best))
        {
            Some(sturdy) => {
                let worst = |it: Ranked| {
                    it.plan.dollars.map_or(duration(it.plan.total.unwrap_or(it.plan.step).high), |cost| {
                        dollars(cost.high)
                    })
                };
                format!(
                    "On a slow network, at the high end of each range, plan {} wins: {} against {}.",
                    sturdy.number,
                    worst(*sturdy),
                    worst(best)
                )
            }
            None => "A slower network would not change the choice.".into(),
        },
    )
}

/// One row for each outcome, with the first layout that had it.
fn rejected<'a>(search: &Search, all: impl Iterator<Item = &'a Rejected>) -> Table {
    let all = all.map(|each| (outcome(each), each)).collect_vec();
    let row = |(words, first): &(String, &Rejected)| {
        let more = all.iter().filter(|(other, _)| other == words).count() - 1;
        row![
            name_of_rejected(search, first),
            if more > 0 { format!("and {more} more") } else { String::new() },
            words
        ]
    };
    Table::new("Ruled out", "lll", &[], all.iter().unique_by(|(words, _)| words).take(MAX_REJECTED).map(row))
}

fn to_paste(report: &Report, plan: &Plan) -> Vec<Block> {
    let code = |title: &str, text: &str| Block::Code { title: title.into(), text: text.into() };
    let (Some(recipe), Some(model)) = (&plan.recipe, &report.model) else {
        let fill = |word: &String| {
            plan.values
                .iter()
                .fold(word.clone(), |word, (name, value)| word.replace(&format!("{{{name}}}"), value))
        };
        return vec![code("The fastest", &command(&report.program.iter().map(fill).collect_vec()))];
    };
    vec![
        code("For accelerate launch --config_file", &recipe.accelerate),
        code("For the trainer", &recipe.trainer),
        code(
            "To see it in full",
            &format!("vramscope fit {}", command(&[std::slice::from_ref(&model.name), &plan.flags].concat())),
        ),
    ]
}
