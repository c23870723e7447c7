use std::{collections::HashMap, path::PathBuf};

use anyhow::Result;
use clap::Args;
use vramscope_gpus::VirtualGpu;
use vramscope_render::text::plain;
use vramscope_report::{Cost, Report};

use crate::{outputs, status::bad_input};

const MAX_PRICE: f64 = 1e9;

#[derive(Args)]
#[command(next_help_heading = "Time")]
pub struct TimeFlags {
    #[command(flatten)]
    pub price: PriceFlag,

    /// Save the estimated timeline of kernels, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

#[derive(Args)]
pub struct PriceFlag {
    /// What a card costs for an hour, such as 2.5; or for each card, such as h100=2.5,l4=0.4
    #[arg(long, value_name = "DOLLARS", value_delimiter = ',', value_parser = price)]
    price: Vec<Price>,
}

#[derive(Clone)]
struct Price {
    card: Option<String>,
    per_hour: f64,
}

fn price(text: &str) -> Result<Price, &'static str> {
    let (card, amount) = text.rsplit_once('=').map_or((None, text), |(card, amount)| (Some(card), amount));
    let amount = amount.trim().trim_start_matches('$').parse().ok();
    let per_hour = amount.filter(|amount| *amount > 0.0 && *amount <= MAX_PRICE);
    let per_hour =
        per_hour.ok_or("expected a price above 0, such as 2.5, or a list such as h100=2.5,l4=0.4")?;
    Ok(Price { card: card.map(|card| card.trim().into()), per_hour })
}

/// What one card of each kind costs for an hour, by its id.
pub struct Prices(pub HashMap<String, f64>);

impl PriceFlag {
    pub fn resolve(&self, gpus: &[VirtualGpu]) -> Result<Prices> {
        let mut prices = HashMap::new();
        for Price { card, per_hour } in &self.price {
            let id = match (card, gpus) {
                (_, []) => return Err(bad_input("--price is for an estimated time. Add --gpu NAME")),
                (None, [only]) if self.price.len() == 1 => &only.card.id,
                (None, _) => {
                    return Err(bad_input(
                        "give --price one number for one card, such as 2.5, or else name each: h100=2.5,l4=0.4",
                    ));
                }
                (Some(name), _) => {
                    let id = vramscope_gpus::find(name).map_or(name, |card| &card.id);
                    let absent =
                        || format!("--price names {}, which is not in --gpu. Add it there", plain(name));
                    &gpus.iter().find(|gpu| gpu.card.id == *id).ok_or_else(|| bad_input(absent()))?.card.id
                }
            };
            if prices.insert(id.clone(), *per_hour).is_some() {
                return Err(bad_input(format!("--price names {} twice. Drop one", plain(id))));
            }
        }
        Ok(Prices(prices))
    }
}

impl Prices {
    /// Refuses prices that leave out some of the cards that are to be ranked.
    pub fn for_ranking(self, gpus: &[VirtualGpu]) -> Result<Self> {
        match gpus.iter().find(|gpu| !self.0.is_empty() && !self.0.contains_key(&gpu.card.id)) {
            Some(gpu) => Err(bad_input(format!(
                "{} has no price, so it cannot be ranked. Add it to --price, or drop it from --gpu",
                plain(&gpu.card.id)
            ))),
            None => Ok(self),
        }
    }

    /// Gives each estimate its cost, for a job of so many cards unless its run names its own.
    pub fn apply(&self, report: &mut Report, cards: u32) {
        for run in &mut report.runs {
            let id = run.gpu.as_ref().or(report.gpu.as_ref()).and_then(|gpu| gpu.id.as_deref());
            let cards = run.gpu.as_ref().map_or(cards, |gpu| gpu.count);
            let Some(per_hour) = id.and_then(|id| self.0.get(id)).map(|price| price * f64::from(cards))
            else {
                continue;
            };
            if let Some(speed) = run.serving.as_mut().and_then(|serving| serving.speed.as_mut()) {
                speed.cost_per_hour = Some(per_hour);
                for load in &mut speed.loads {
                    load.cost_per_million_tokens = Some(per_hour / 3600.0 * 1e6 / load.tokens_per_s);
                }
            }
            if let Some(timing) = &mut run.estimated_timing {
                timing.cost = Some(Cost {
                    per_hour,
                    per_thousand_steps: per_hour / 3600.0 * 1e3 * timing.time.seconds,
                    per_million_tokens: timing.tokens_per_s.map(|rate| per_hour / 3600.0 * 1e6 / rate),
                });
            }
        }
    }
}

impl TimeFlags {
    pub fn wants_trace(&self) -> bool {
        self.trace.is_some()
    }

    /// Fails now if the trace could not be saved later. Its file joins those that are `taken`.
    pub fn check(&self, taken: &mut Vec<PathBuf>) -> Result<()> {
        if let Some(path) = &self.trace {
            if outputs::is_stdout(path) {
                return Err(bad_input("Perfetto opens a file. Give --trace a name in place of `-`"));
            }
            outputs::check_free(path, taken)?;
            taken.push(path.clone());
        }
        Ok(())
    }

    pub fn save_trace(&self, report: &Report) -> Result<()> {
        self.trace.as_ref().map_or(Ok(()), |path| outputs::save(path, &vramscope_render::trace(report)))
    }
}
