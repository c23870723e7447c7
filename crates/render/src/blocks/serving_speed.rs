//! What each user of an inference server sees, as the virtual clock estimates it.

use vramscope_report::{Load, Run, Serving, Speed};

use super::{Block, Table};
use crate::text::{estimate, known, list, rate, thousands};

/// A row for each load on one kind of card.
pub fn of_loads(serving: &Serving) -> Vec<Block> {
    let Some((speed, requests)) = serving.speed.as_ref().zip(serving.requests_served) else {
        return Vec::new();
    };
    let has_price = speed.cost_per_hour.is_some();
    let head = head(has_price);
    let rows = speed.loads.iter().map(|load| row(load, has_price));
    let title = format!("Estimated speed, {}", workload(speed));
    vec![
        Block::Table(Table::new(&title, &"r".repeat(head.len()), &head, rows)),
        Block::Paragraph(format!("vLLM served {requests} requests for this. {}", limits(speed))),
    ]
}

/// Two rows for each kind of card: one user, and the most that run at once.
pub fn of_cards(runs: &[Run]) -> Vec<Block> {
    let speeds: Vec<_> =
        runs.iter().filter_map(|run| Some((run.gpu.as_ref()?, run.server()?.speed.as_ref()?))).collect();
    let Some((_, least_sure)) = speeds.iter().max_by_key(|(_, speed)| speed.scaled) else {
        return Vec::new();
    };
    let has_price = speeds.iter().any(|(_, speed)| speed.cost_per_hour.is_some());
    let mut rows = Vec::new();
    for (gpu, speed) in &speeds {
        let busiest = speed.loads.last().filter(|load| load.users > 1);
        for load in speed.loads.first().into_iter().chain(busiest) {
            rows.push([vec![known(gpu.id.as_ref())], row(load, has_price)].concat());
        }
    }
    let head = [vec!["card"], head(has_price)].concat();
    let title = format!("Estimated speed, {}", workload(least_sure));
    vec![
        Block::Table(Table::new(&title, &format!("l{}", "r".repeat(head.len() - 1)), &head, rows)),
        Block::Paragraph(limits(least_sure)),
    ]
}

fn head(has_price: bool) -> Vec<&'static str> {
    let price = has_price.then_some("$ a million tokens");
    ["users", "first token", "each further token", "tokens/s"].into_iter().chain(price).collect()
}

fn row(load: &Load, has_price: bool) -> Vec<String> {
    let (first, further) = (estimate(load.first_token), estimate(load.per_token));
    let price = has_price.then(|| known(cost(load)));
    [thousands(load.users), first, further, rate(load.tokens_per_s)].into_iter().chain(price).collect()
}

/// Its range is in proportion to that of a request's time.
fn cost(load: &Load) -> Option<String> {
    let (amount, time) = (load.cost_per_million_tokens?, load.request);
    let at = |seconds: f64| rate(amount * seconds / time.seconds);
    Some(format!("{} ({} to {})", at(time.seconds), at(time.low), at(time.high)))
}

fn workload(speed: &Speed) -> String {
    let (prompt, answer) = (thousands(speed.prompt_tokens), thousands(speed.new_tokens));
    format!("with prompts of {prompt} tokens and answers of {answer}")
}

fn limits(speed: &Speed) -> String {
    let scaled = if speed.scaled { " A card's rates are scaled from a similar card's." } else { "" };
    let left_out = list(&speed.left_out);
    format!("Users are taken to be evenly spread in time. The times leave out {left_out}.{scaled}")
}
