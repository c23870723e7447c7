//! What each user of an inference server sees, and which server meets the limits for the least.

use itertools::Itertools;
use vramscope_report::{Limits, Load, Report, Run, Serving, Speed};

use super::{Block, serving::users};
use crate::{
    headline::{Answer, Tone, cards},
    table::{Columns, Table},
    text::{command, duration, estimate, list, rate, thousands},
};

fn speeds(runs: &[Run]) -> impl Iterator<Item = (&Run, &Serving, &Speed)> + Clone {
    let comparable = runs.iter().filter(move |run| runs.len() == 1 || run.gpu.is_some());
    comparable.filter_map(|run| Some((run, run.server()?, run.server()?.speed.as_ref()?)))
}

/// Such as `2 × h100`, where several servers are compared.
pub fn name(run: &Run) -> Option<String> {
    let (gpu, id) = run.gpu.as_ref().and_then(|gpu| Some((gpu, gpu.id.clone()?)))?;
    Some(if gpu.count > 1 { format!("{} × {id}", gpu.count) } else { id })
}

/// Such as `500 ms for the first token and 30.0 ms for each further one`.
fn in_words(first_token: Option<f64>, per_token: Option<f64>) -> String {
    let first = first_token.map(|time| format!("{} for the first token", duration(time)));
    first
        .into_iter()
        .chain(per_token.map(|time| format!("{} for each further token", duration(time))))
        .join(" and ")
}

/// The answer to limits. The runs are ranked, the cheapest first.
pub fn within_limits(report: &Report) -> Option<Vec<Answer>> {
    let (run, serving, speed) = speeds(&report.runs).next()?;
    let limits = speed.limits?;
    let (asked, card) =
        (in_words(limits.first_token, limits.per_token), cards(run.gpu.as_ref().or(report.gpu.as_ref())?));
    let Some(load) = serving.load_within_limits() else {
        let alone = speed.loads.iter().min_by_key(|load| load.users)?;
        let nearest = in_words(Some(alone.first_token.seconds), Some(alone.per_token.seconds));
        let sentence =
            format!("No user is served within {asked}. The nearest is one user on {card}, with {nearest}.");
        return Some(vec![(Tone::Bad, sentence)]);
    };
    let price = cost(load).map(|amount| format!(", at ${amount} for a million")).unwrap_or_default();
    let which = match (report.runs.len(), load.cost_per_million_tokens) {
        (1, _) => format!("Serves {} within {asked}, on {card}", users(load.users)),
        (_, Some(_)) => format!("The cheapest within {asked} is {card}, with {}", users(load.users)),
        (_, None) => format!(
            "The most tokens for each card within {asked} come from {card}, with {}",
            users(load.users)
        ),
    };
    let sure = speed.loads.iter().filter(|load| limits.surely_allow(load)).map(|load| load.users).max();
    let doubt = (sure < Some(load.users)).then(|| match sure {
        Some(count) => {
            format!("At {}, the whole range of each time is within the limits.", users(count))
        }
        None => "The high end of a range misses the limits at every load.".into(),
    });
    let answer = format!("{which}: an estimated {} tokens a second{price}.", rate(load.tokens_per_s));
    Some([(Tone::Good, answer)].into_iter().chain(doubt.map(|doubt| (Tone::Plain, doubt))).collect())
}

/// A row for each load of one server. Several get a row for the limits, or else one user and their busiest load.
pub fn blocks(runs: &[Run]) -> Option<Vec<Block>> {
    let (_, _, least_sure) = speeds(runs).max_by_key(|(.., speed)| speed.scaled)?;
    let rows = speeds(runs).flat_map(|(run, serving, speed)| {
        let is_shown = move |load: &&Load| match (runs.len(), serving.load_within_limits()) {
            (1, _) => true,
            (_, Some(within)) => *load == within,
            (_, None) => {
                Some(*load) == speed.loads.first()
                    || (speed.limits.is_none() && Some(*load) == speed.loads.last())
            }
        };
        speed.loads.iter().filter(is_shown).map(move |load| (run, load, speed.limits))
    });
    let is_over = |load: &Load, limits: Option<Limits>| limits.is_some_and(|limits| !limits.allow(load));
    let columns = Columns::of(rows)
        .add("cards", |(run, ..)| name(run))
        .add("requests/s", |(_, load, _)| load.rate.map(rate))
        .add("users", |(_, load, _)| Some(thousands(load.users)))
        .add("first token", |(_, load, _)| Some(estimate(load.first_token)))
        .add("p99", |(_, load, _)| Some(duration(load.first_token_p99?.seconds)))
        .add("each further token", |(_, load, _)| Some(estimate(load.per_token)))
        .add("p99", |(_, load, _)| Some(duration(load.per_token_p99?.seconds)))
        .add("tokens/s", |(_, load, _)| Some(rate(load.tokens_per_s)))
        .add("$ a million tokens", |(_, load, _)| cost(load))
        .add("", |(_, load, limits)| limits.map(|_| if is_over(load, limits) { "over" } else { "" }));
    let (prompt, answer) = (thousands(least_sure.prompt_tokens), thousands(least_sure.new_tokens));
    let title = format!("Estimated speed, with prompts of {prompt} tokens and answers of {answer}");

    let remarks = [
        Some(
            "Times are medians. The 99th percentile, tokens/s and the cost have ranges in proportion.".into(),
        ),
        (least_sure.prefix_tokens > 0)
            .then(|| format!("The prompts share {} tokens.", thousands(least_sure.prefix_tokens))),
        (!least_sure.left_out.is_empty())
            .then(|| format!("The times leave out {}.", list(&least_sure.left_out))),
        least_sure.scaled.then(|| "A card's rates are scaled from a similar card's.".into()),
    ];
    let mut blocks = vec![
        Block::Table(Table::of_columns(&title, &columns.built, "-")),
        Block::Paragraph(remarks.into_iter().flatten().join(" ")),
    ];
    let best = speeds(runs).next().filter(|(_, serving, _)| serving.load_within_limits().is_some());
    blocks.extend(
        best.map(|(_, serving, _)| Block::Code {
            title: "To start it".into(),
            text: command(&serving.command),
        }),
    );
    Some(blocks)
}

/// The cost of a million tokens. Its range is in proportion to that of a request's time.
fn cost(load: &Load) -> Option<String> {
    let (amount, time) = (load.cost_per_million_tokens?, load.request);
    let at = |seconds: f64| rate(amount * seconds / time.seconds);
    Some(format!("{} ({} to {})", at(time.seconds), at(time.low), at(time.high)))
}
