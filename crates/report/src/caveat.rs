//! Warnings that go with a result.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Cure, Guess, Line};

/// A reason to trust a run's figures less, or to read them with care.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Caveat {
    pub kind: CaveatKind,
    pub message: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Whether it could change the verdict. If so, it is in the headline.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub decisive: bool,
    /// The most that it leaves out of a card's figures, where that is known. The safety margin includes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uncounted: Option<Bytes>,
    /// For memory that a change would avoid: what it holds of the peak.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held: Option<Bytes>,
    /// Whether it only says that the program did as little as was asked, by `--steps` or by its own code.
    #[serde(skip)]
    pub is_asked_for: bool,
    /// Set if runs with other placeholders can show how much it matters.
    #[serde(skip)]
    pub guess: Option<Guess>,
    /// Set if a run can show what avoiding it saves.
    #[serde(skip)]
    pub cure: Option<Cure>,
}

impl Caveat {
    /// A caveat about the run as a whole.
    pub fn new(kind: CaveatKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            file: None,
            line: None,
            decisive: false,
            uncounted: None,
            held: None,
            is_asked_for: false,
            guess: None,
            cure: None,
        }
    }

    /// A caveat about the run as a whole that could change its verdict.
    pub fn decisive(kind: CaveatKind, message: impl Into<String>) -> Self {
        Self { decisive: true, ..Self::new(kind, message) }
    }

    pub fn place(&self) -> Option<Line> {
        self.file.clone().zip(self.line).map(|(file, line)| Line { file, line })
    }

    /// The same about a line of source, if there is one.
    pub fn at(self, line: Option<Line>) -> Self {
        let (file, line) = line.map(|at| (at.file, at.line)).unzip();
        Self { file, line, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CaveatKind {
    /// The program called a CUDA function that the virtual GPU does not have.
    UncoveredCall,
    /// A value that no kernel computed decided a shape, or reached the host as an integer or a boolean.
    UnknownValue,
    /// A large part of the peak comes from a fallback or a mistake, which a change would avoid.
    Avoidable,
    /// The run did not get to its end.
    Incomplete,
    /// Part of the measurement is missing.
    Unmeasured,
    /// Memory grew from step to step, or piled up in a loop.
    Climbing,
    /// The times vary too much to be relied on.
    Noise,
    /// Other processes were using the card.
    OtherProcesses,
    /// Why the verdict is `tight`.
    Tight,
    /// Memory that a real card needs and that is not counted here.
    Estimated,
    /// The model that ran may differ from the one that was asked for.
    Model,
    /// The host read floats that no kernel computed, such as a loss.
    UnknownFloat,
    /// The program read the virtual GPU's clock.
    VirtualTime,
    /// The file guard or the environment limited the program.
    Environment,
}
