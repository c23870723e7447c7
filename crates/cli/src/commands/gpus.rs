use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::Args;
use serde_json::json;
use vramscope_gpus::{CARDS, Card};
use vramscope_launch::{Measured, measure_card};
use vramscope_render::text::{columns, command, known, paragraph, plain};

use crate::{
    flags::PythonFlag,
    outputs,
    status::{Status, bad_input},
};

/// List the virtual GPUs, or describe the real card in this machine
#[derive(Args)]
#[command(mut_arg("python", |python| python.requires("measure")))]
pub struct Arguments {
    /// Save the list as JSON; `-` is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Describe the real card in a file that --gpu takes; `-` is standard output
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    measure: Option<PathBuf>,

    #[command(flatten)]
    python: PythonFlag,
}

impl Arguments {
    pub fn run(self) -> Result<Status> {
        match &self.measure {
            Some(file) => measure(file, &self.python.path())?,
            None => list(self.json.as_deref())?,
        }
        Ok(Status::Done)
    }
}

fn capability(card: &Card) -> String {
    format!("{}.{}", card.capability.0, card.capability.1)
}

fn list(json: Option<&Path>) -> Result<()> {
    let row = |card: &Card| {
        let name = format!("{}{}", card.name, if card.unconfirmed { " *" } else { "" });
        vec![card.id.clone(), name, capability(card), card.capacity.to_string(), card.context().to_string()]
    };
    let head = ["--gpu", "name", "capability", "capacity", "context (estimated)"].map(String::from).to_vec();
    let table = columns("llrrr", [head].into_iter().chain(CARDS.iter().map(row)));
    let text = format!(
        "{table}\n\n* Its figures are unconfirmed.\n\
         For any other card, run `vramscope gpus --measure FILE` on its machine and give --gpu FILE,\n\
         or give the nearest of these and --capacity.\n"
    );
    let entries = Vec::from_iter(
        CARDS.iter().map(|card| Card { context_reading: Some(card.context()), ..card.clone() }),
    );
    outputs::show_listing(&text, &json!({"schema": vramscope_report::SCHEMA, "gpus": entries}), json)
}

fn measure(file: &Path, python: &Path) -> Result<()> {
    let name = file.display();
    outputs::check_free(file, &[])?;
    // Only an earlier description of the same card is replaced.
    let is_taken = !outputs::is_stream(file) && file.metadata().is_ok_and(|it| it.len() > 0);
    let taken = |what: &str| bad_input(format!("{name} exists, and {what}. Pick another name, or delete it"));
    let earlier = is_taken.then(|| Card::read(file)).transpose().map_err(|_| taken("is no card file"))?;

    let Measured { card, warnings } = measure_card(python)?;
    if let Some(other) = earlier.filter(|earlier| earlier.name != card.name) {
        return Err(taken(&format!("describes the {}", other.name)));
    }
    outputs::save(file, &(serde_json::to_string_pretty(&card)? + "\n"))?;

    let mut text = summary(&card);
    for warning in warnings {
        text += &format!("\n{}\n", paragraph("", &plain(&warning)));
    }
    if outputs::is_stream(file) {
        // There is nowhere to say that standard error is closed.
        let _ = write!(io::stderr(), "{text}");
        return Ok(());
    }
    // A bare word could also be the name of a listed card.
    let value =
        if vramscope_gpus::find(&name.to_string()).is_ok() { format!("./{name}") } else { name.to_string() };
    outputs::print(&format!(
        "{text}\nSaved. On any machine, use it with --gpu {}\n",
        plain(&command(&[value]))
    ))
}

fn summary(card: &Card) -> String {
    let rows = [
        ("capability", capability(card)),
        ("multiprocessors", card.multiprocessors.to_string()),
        ("capacity", card.capacity.to_string()),
        ("context", known(card.context_reading)),
        ("L2 cache", known(card.l2)),
        ("NVLink (a guess)", if card.nvlink { "yes" } else { "no" }.into()),
    ];
    let rates = card.rates.into_iter().flat_map(|rates| {
        [
            ("float32 products", format!("{:.1} TFLOP/s", rates.float32_tflops)),
            ("float16 products", format!("{:.0} TFLOP/s", rates.half_tflops)),
            ("memory", format!("{:.0} GB/s", rates.memory_gb_per_s)),
            ("from the host", format!("{:.0} GB/s", rates.host_gb_per_s)),
        ]
    });
    let rows = rows.into_iter().chain(rates).map(|(label, value)| vec![label.into(), value]);
    format!("{}\n{}\n", plain(&card.name), columns("lr", rows))
}
