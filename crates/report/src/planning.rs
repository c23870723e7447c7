//! The results of running the work again, at other sizes or in other ways.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Cure, Doubt, Estimate, Gpu, Media, Run, Verdict};

/// The largest value of one quantity that fits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Maximum {
    /// The value of `fit --max`, or the name of a placeholder in the user's command.
    pub of: String,
    /// The card, if the report is of several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Gpu>,
    /// Whichever of these was held fixed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<u64>,
    /// The sizes that differ from search to search.
    #[serde(flatten)]
    pub media: Media,
    /// It is 0 if no value was seen to fit.
    pub largest: u64,
    /// The next value that the model takes, if that is not one more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<u64>,
    /// If the search was interrupted: the smallest value above the largest that had failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_at: Option<u64>,
    pub bound: Bound,
    /// A value that also fits on a card that is smaller by `margin`; 0 if none does.
    pub careful: Option<u64>,
    /// The room that `careful` leaves for what is only estimated.
    pub margin: Bytes,
}

impl Maximum {
    /// The value after the largest.
    pub fn next_value(&self) -> u64 {
        self.next.unwrap_or(self.largest + 1)
    }

    /// The largest value, unless the search came to no answer.
    pub fn answer(&self) -> Option<u64> {
        match (self.bound, self.largest) {
            (Bound::Interruption, _) | (Bound::Failure, 0) => None,
            _ => Some(self.largest),
        }
    }
}

/// Why no larger value was found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    /// The next one up ran out of memory.
    Memory,
    /// The next one up failed for another reason.
    Failure,
    /// The model has no positions for more.
    Model,
    /// The search goes no higher.
    Search,
    #[default]
    Interruption,
}

/// A change that was run, and made the work fit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Suggestion {
    /// To append to the same command.
    pub flags: Vec<String>,
    /// For the user's own program, which has no flags to append.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<Cure>,
    /// What it costs, in a few words.
    pub price: String,
    pub verdict: Verdict,
    pub peak_allocated: Bytes,
    pub peak_reserved: Option<Bytes>,
    /// Of a step or a call with the change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_time: Option<Estimate>,
    /// Of that time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub doubts: Vec<Doubt>,
    /// Its time for the same data, over that of the work as it was given, on a card with no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slowdown: Option<f64>,
    /// For a server: how many its cache then holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub users: Option<u64>,
}

impl Suggestion {
    /// One that has only the time of `run`, if that is more than a lower bound.
    pub fn timed_as(run: &Run) -> Self {
        let timing = run.estimated_timing.as_ref().filter(|it| !it.at_least);
        Self {
            estimated_time: timing.map(|it| it.time),
            doubts: timing.map(|it| it.doubts.clone()).unwrap_or_default(),
            ..Self::default()
        }
    }
}
