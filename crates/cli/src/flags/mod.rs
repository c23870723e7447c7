//! Groups of flags that several commands share.

mod card;
mod workload;

use std::{path::PathBuf, time::Duration};

use clap::Args;

pub use self::{card::CardFlags, workload::WorkloadFlags};

#[derive(Args)]
pub struct PythonFlag {
    /// The interpreter that has torch [default: the one that vramscope is installed in]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

impl PythonFlag {
    pub fn path(&self) -> PathBuf {
        self.python.clone().unwrap_or_else(vramscope_runner::default_python)
    }
}

/// A length of time: a number of seconds, or one with `ms`, `s`, `m` or `h` after it.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    const UNITS: [(&str, f64); 5] = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("", 1.0)];
    let seconds =
        UNITS.iter().find_map(|(unit, scale)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * scale));
    let within_a_year = seconds.filter(|seconds| (0.001..=365.0 * 86_400.0).contains(seconds));
    within_a_year.map(Duration::from_secs_f64).ok_or("expected seconds above 0, such as 2, 0.5 or 10m")
}
