//! What changed between two sets of runs.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Bytes, Verdict};

/// The totals that a budget is for: that of a run, and that of a snapshot.
pub const PEAKS: [&str; 2] = ["peak allocated", "peak requested"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub before: String,
    pub after: String,
    pub pairs: Vec<Pair>,
    /// The runs that have no counterpart.
    pub unmatched: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget: Option<Allowance>,
}

/// How much a peak may grow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Allowance {
    Percent(f64),
    Bytes(Bytes),
}

impl FromStr for Allowance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let allowance = match text.trim().strip_suffix('%') {
            Some(number) => {
                number.trim().parse().ok().filter(|it| (0.0..1e9).contains(it)).map(Self::Percent)
            }
            None => text.parse().ok().map(Self::Bytes),
        };
        allowance.ok_or("expected a share such as 10%, or a size such as 500MiB")
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Percent(percent) => write!(formatter, "{percent}%"),
            Self::Bytes(size) => size.fmt(formatter),
        }
    }
}

/// How growth stands to its budget, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spending {
    Within,
    Unknown,
    Over,
    RanOut,
}

impl Comparison {
    /// That of the worst pair, if there is a budget.
    pub fn against_budget(&self) -> Option<Spending> {
        let budget = self.budget?;
        Some(self.pairs.iter().map(|pair| pair.against(budget)).max().unwrap_or(Spending::Unknown))
    }
}

impl Pair {
    fn against(&self, budget: Allowance) -> Spending {
        let peaks = self.totals.iter().filter(|change| PEAKS.contains(&change.name.as_str()));
        match (self.verdicts, peaks.filter_map(|change| change.before.zip(change.after)).next()) {
            ([_, Verdict::Oom], _) => Spending::RanOut,
            // A run that failed may not have reached its peak.
            ([Verdict::Unknown, _] | [_, Verdict::Unknown], _) | (_, None) => Spending::Unknown,
            ([Verdict::Oom, _], _) => Spending::Within,
            (_, Some((before, after))) => {
                let growth = after.saturating_sub(before);
                let is_within = match budget {
                    Allowance::Percent(percent) => growth.0 as f64 <= before.0 as f64 * percent / 100.0,
                    Allowance::Bytes(size) => growth <= size,
                };
                if is_within { Spending::Within } else { Spending::Over }
            }
        }
    }
}

/// One run and its counterpart. The figures are those of the fullest device of each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    pub name: String,
    pub verdicts: [Verdict; 2],
    pub totals: Vec<Change<Bytes>>,
    pub categories: Vec<Change<Bytes>>,
    /// The lines that changed, at the peak and at the end, by how much they grew.
    pub sites: Vec<Change<Bytes>>,
    pub end_sites: Vec<Change<Bytes>>,
    /// Seconds.
    pub times: Vec<Change<f64>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change<T> {
    pub name: String,
    pub before: Option<T>,
    pub after: Option<T>,
}

impl Change<Bytes> {
    pub fn growth(&self) -> Option<i128> {
        Some(i128::from(self.after?.0) - i128::from(self.before?.0))
    }
}
