//! Groups of flags that several commands share.

mod card;
mod techniques;
mod time;
pub mod values;
mod workload;

use std::path::PathBuf;

use clap::Args;

pub use self::{card::CardFlags, time::TimeFlags, workload::WorkloadFlags};

#[derive(Args)]
pub struct PythonFlag {
    /// The interpreter that has torch [default: the one that vramscope is installed in]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

impl PythonFlag {
    pub fn path(&self) -> PathBuf {
        self.python.clone().unwrap_or_else(vramscope_launch::default_python)
    }
}
