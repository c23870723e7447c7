//! What `plan` found.

use std::{collections::BTreeMap, ops::Not};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, Estimate, Mesh, Run, Strategy, Verdict};

/// One way to do the work, which was run and fits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    pub gpu: String,
    pub count: u32,
    /// For a model: all that `fit MODEL` needs to run it again.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
    /// For a command: the value of each placeholder.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, String>,
    pub spare: Option<Bytes>,
    pub step: Estimate,
    /// The work of its step over that of the first plan's, if they differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub work: Option<f64>,
    /// Of all the steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total: Option<Estimate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dollars: Option<Dollars>,
    /// Whether it is within the range of the first plan.
    #[serde(skip_serializing_if = "Not::not")]
    pub tied: bool,
    /// Whether it is the best if every time is at the high end of its range, as on a slow network.
    #[serde(skip_serializing_if = "Not::not")]
    pub best_if_slow: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipe: Option<Recipe>,
}

/// How a step of training is divided among cards and passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Layout {
    pub strategy: Option<Strategy>,
    #[serde(flatten)]
    pub mesh: Mesh,
    /// The sequences of one pass, on each card or group that has its own.
    pub batch: u64,
    pub accumulate: u64,
    pub checkpointing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dollars {
    pub likely: f64,
    pub low: f64,
    pub high: f64,
}

impl Dollars {
    pub fn of(time: Estimate, per_hour: f64) -> Self {
        let Estimate { seconds: likely, low, high } = time.times(per_hour / 3600.0);
        Self { likely, low, high }
    }
}

/// The text of two YAML files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    /// For `accelerate launch --config_file`.
    pub accelerate: String,
    /// The trainer's arguments.
    pub trainer: String,
}

/// What a search was for, and what it left out of the plans.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Search {
    /// A search over a command has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goal: Option<Goal>,
    /// The placeholders of a command, in the order given.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub varied: Vec<String>,
    /// How many ways there were to choose from.
    pub candidates: usize,
    /// How many of them were not run, since they could not fit or could not win.
    pub skipped: usize,
    /// If no plan meets the deadline: the fastest. The one run is then its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nearest: Option<Plan>,
    /// Those that were run and are no plan, the nearest to fitting first.
    pub rejected: Vec<Rejected>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Goal {
    pub tokens: u64,
    pub length: u64,
    pub global_batch: u64,
    /// The deadline, in seconds.
    pub within: Option<f64>,
}

impl Goal {
    pub fn steps(self) -> u64 {
        self.tokens.div_ceil(self.length * self.global_batch)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rejected {
    pub gpu: String,
    pub count: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, String>,
    /// It is `unknown` if the program refused.
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needed_at_least: Option<Bytes>,
    /// Why it failed, or the doubt that makes it tight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Rejected {
    /// What its run says of it.
    pub fn by(run: &Run) -> Self {
        let doubt = run.caveats.iter().find(|caveat| caveat.decisive && run.is_in_doubt());
        let error = run.error.clone().or(doubt.map(|caveat| caveat.message.clone()));
        Self { verdict: run.verdict, needed_at_least: run.needed_at_least, error, ..Self::default() }
    }
}
