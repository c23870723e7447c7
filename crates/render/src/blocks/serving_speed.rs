//! What each user of an inference server sees, as the virtual clock estimates it.

use vramscope_report::{Load, Run};

use super::Block;
use crate::{
    table::{Columns, Table},
    text::{estimate, list, rate, thousands},
};

/// A row for each load on one kind of card. Several kinds get two each: one user, and the most that run at once.
pub fn blocks(runs: &[Run]) -> Option<[Block; 2]> {
    let comparable = runs.iter().filter(|run| runs.len() == 1 || run.gpu.is_some());
    let speeds = comparable.filter_map(|run| Some((run, run.server()?.speed.as_ref()?)));
    let (run, least_sure) = speeds.clone().max_by_key(|(_, speed)| speed.scaled)?;
    let rows = speeds.flat_map(|(run, speed)| {
        let is_shown =
            |(index, _): &(usize, _)| runs.len() == 1 || [0, speed.loads.len() - 1].contains(index);
        speed.loads.iter().enumerate().filter(is_shown).map(move |(_, load)| (run, load))
    });
    let columns = Columns::of(rows)
        .add("card", |(run, _)| run.gpu.as_ref()?.id.as_ref())
        .add("users", |(_, load)| Some(thousands(load.users)))
        .add("first token", |(_, load)| Some(estimate(load.first_token)))
        .add("each further token", |(_, load)| Some(estimate(load.per_token)))
        .add("tokens/s", |(_, load)| Some(rate(load.tokens_per_s)))
        .add("$ a million tokens", |(_, load)| cost(load));
    let (prompt, answer) = (thousands(least_sure.prompt_tokens), thousands(least_sure.new_tokens));
    let title = format!("Estimated speed, with prompts of {prompt} tokens and answers of {answer}");

    let requests = run.server()?.requests_served.filter(|_| runs.len() == 1);
    let served = requests.map(|count| format!("vLLM served {count} requests for this. ")).unwrap_or_default();
    let scaled = if least_sure.scaled { " A card's rates are scaled from a similar card's." } else { "" };
    let left_out = list(&least_sure.left_out);
    let limits = format!(
        "{served}Users are taken to be evenly spread in time. The times leave out {left_out}.{scaled}"
    );
    Some([Block::Table(Table::of_columns(&title, &columns.built, "-")), Block::Paragraph(limits)])
}

/// The cost of a million tokens. Its range is in proportion to that of a request's time.
fn cost(load: &Load) -> Option<String> {
    let (amount, time) = (load.cost_per_million_tokens?, load.request);
    let at = |seconds: f64| rate(amount * seconds / time.seconds);
    Some(format!("{} ({} to {})", at(time.seconds), at(time.low), at(time.high)))
}
