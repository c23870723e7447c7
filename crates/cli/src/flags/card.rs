use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::{
    Arg, ArgAction, Args, Command,
    builder::{PossibleValue, TypedValueParser},
    value_parser,
};
use itertools::Itertools;
use vramscope_gpus::{CARDS, Card, Cluster, VirtualGpu};
use vramscope_render::text::plain;
use vramscope_report::{Assumption, Bytes};

use crate::status::bad_input;

/// The card whose other properties are used when only `--capacity` is given.
const SIMILAR_CARD: &str = "a100-80gb";

#[derive(Args)]
#[command(next_help_heading = "Virtual GPU")]
pub struct CardFlags {
    /// The card, such as h100, A100-80GB or 4090, or a card file; see `vramscope gpus`. `fit`, `plan` and `serve` take a list, or `all`
    #[arg(long, value_name = "NAME", value_parser = CardsParser, hide_possible_values = true)]
    gpu: Option<Cards>,

    /// The card's memory, such as 48GiB, for a card that is not listed
    #[arg(long, value_name = "SIZE")]
    capacity: Option<Bytes>,

    /// How many cards there are; `plan` and `serve` take a list [default: 1]
    #[arg(
        long = "count", value_name = "N", value_delimiter = ',', action = ArgAction::Set,
        value_parser = value_parser!(u32).range(1..=1 << 17),
    )]
    counts: Vec<u32>,

    /// How many cards of a large job share a machine [default: 8, or those that the launcher starts]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 17))]
    cards_per_machine: Option<u32>,

    /// What joins the machines, in Gbit/s for each card [default: that of NVIDIA's own system]
    #[arg(long, value_name = "GBITS", value_parser = gigabits)]
    network: Option<f64>,
}

fn gigabits(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.01..=1e5).contains(rate));
    rate.ok_or("give the Gbit/s for each card as a number from 0.01 to 100000, such as 400")
}

impl CardFlags {
    pub fn counts(&self) -> Vec<u32> {
        self.counts.iter().copied().unique().collect()
    }

    /// For a command that takes no list.
    pub fn count(&self) -> Result<Option<u32>> {
        let only = self.counts().into_iter().at_most_one();
        only.map_err(|_| bad_input("only `plan MODEL` and `serve` compare counts. Give --count one number"))
    }

    /// The card files that were read.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let from_files = self.gpu.iter().flatten().filter(|card| !CARDS.contains(card));
        from_files.map(|card| PathBuf::from(&card.id)).collect()
    }

    /// Those, and any file that a command may name.
    pub fn inputs_with(&self, command: &[OsString]) -> Vec<PathBuf> {
        command.iter().map(PathBuf::from).chain(self.inputs()).collect()
    }

    /// The one kind of virtual GPU, if it is asked for.
    pub fn resolve(&self, assumed: &mut Vec<Assumption>) -> Result<Option<VirtualGpu>> {
        let count = self.count()?.unwrap_or(1);
        match self.resolve_all(assumed)?[..] {
            [] => Ok(None),
            [gpu] if count <= VirtualGpu::MAX_COUNT => Ok(Some(VirtualGpu { count, ..gpu })),
            [_] => Err(bad_input(format!(
                "a machine has at most {} cards. Lower --count; `run --world-size` stands for a larger job",
                VirtualGpu::MAX_COUNT
            ))),
            _ => Err(bad_input("only `fit`, `plan MODEL` and `serve` compare cards. Give --gpu one name")),
        }
    }

    /// One card of each kind, for a command that cannot do without one.
    pub fn resolve_some(&self, assumed: &mut Vec<Assumption>) -> Result<Vec<VirtualGpu>> {
        let advice =
            "name a card with --gpu, such as `--gpu h100` or `--gpu all`. `vramscope gpus` lists them";
        Some(self.resolve_all(assumed)?).filter(|gpus| !gpus.is_empty()).ok_or_else(|| bad_input(advice))
    }

    /// One card of each kind that is asked for.
    fn resolve_all(&self, assumed: &mut Vec<Assumption>) -> Result<Vec<VirtualGpu>> {
        let cluster = Cluster {
            cards_per_machine: self.cards_per_machine,
            network_gbits: self.network,
            launched: None,
        };
        let cards = match (&self.gpu, self.capacity, self.counts.first()) {
            (Some(cards), Some(_), _) if cards.len() > 1 => {
                return Err(bad_input("--capacity describes one card. Drop it, or give --gpu one name"));
            }
            (Some(cards), ..) => cards.clone(),
            (None, Some(_), _) => {
                let reason = "for all but the capacity; it decides the kernels";
                assumed.push(Assumption::new("--gpu", SIMILAR_CARD, reason));
                vec![vramscope_gpus::find(SIMILAR_CARD)?]
            }
            (None, None, Some(_)) => return Err(bad_input("--count is for virtual cards. Add --gpu NAME")),
            (None, None, None) if cluster != Cluster::default() => {
                return Err(bad_input(
                    "--network and --cards-per-machine are for virtual cards. Add --gpu NAME",
                ));
            }
            (None, None, None) => Vec::new(),
        };
        let joined = |card: &'static Card| {
            Ok(VirtualGpu { cluster, ..sized(card, self.capacity.unwrap_or(card.capacity))? })
        };
        cards.into_iter().map(joined).collect()
    }
}

fn sized(card: &'static Card, capacity: Bytes) -> Result<VirtualGpu> {
    if capacity <= card.context() {
        return Err(bad_input(format!(
            "a capacity of {capacity} leaves nothing beside the CUDA context of {}. Give a size with its unit, \
             such as 24GiB",
            card.context()
        )));
    }
    if capacity > VirtualGpu::MAX_CAPACITY {
        return Err(bad_input(format!("the largest capacity is {}", VirtualGpu::MAX_CAPACITY)));
    }
    Ok(VirtualGpu::new(card, capacity))
}

type Cards = Vec<&'static Card>;

fn cards(list: &str) -> Result<Cards, String> {
    let mut cards = Vec::new();
    if list.eq_ignore_ascii_case("all") {
        cards.extend(CARDS.iter());
        cards.sort_by_key(|card| card.capacity);
        return Ok(cards);
    }
    // The name of a file may have a comma in it.
    let names =
        if Path::new(list).is_file() { vec![list] } else { list.trim_end_matches(',').split(',').collect() };
    for name in names {
        let card = card(name.trim()).map_err(|message| plain(&message))?;
        cards.extend((!cards.contains(&card)).then_some(card));
    }
    Ok(cards)
}

/// A listed card, or else the one in a file.
fn card(name: &str) -> Result<&'static Card, String> {
    let path = Path::new(name);
    let is_path = name.contains('/') || name.to_lowercase().ends_with(".json");
    match vramscope_gpus::find(name) {
        Ok(card) if !is_path => Ok(card),
        Err(error) if !is_path && !path.is_file() => Err(error.to_string()),
        _ => Card::read(path).map(Card::leak).map_err(|error| format!("{name} {error}")),
    }
}

/// Takes any spelling, and offers the plain ones to a shell's completion.
#[derive(Clone)]
struct CardsParser;

impl TypedValueParser for CardsParser {
    type Value = Cards;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, value: &OsStr) -> Result<Cards, clap::Error> {
        cards.parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(CARDS.iter().map(|card| card.id.as_str()).chain(["all"]).map(PossibleValue::new)))
    }
}
