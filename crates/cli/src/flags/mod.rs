//! Groups of flags that several commands share.

mod card;
mod guard;
mod layout;
mod model;
mod program;
mod techniques;
mod time;
pub mod values;
mod workload;

use std::path::PathBuf;

use clap::Args;

pub use self::{
    card::CardFlags,
    guard::GuardFlags,
    layout::LayoutFlags,
    model::ModelFlags,
    program::ProgramFlags,
    techniques::TrainingFlags,
    time::{PriceFlag, TimeFlags},
    workload::WorkloadFlags,
};

#[derive(Args)]
pub struct PythonFlag {
    /// The interpreter that has torch, or vLLM for `serve` [default: the one that vramscope is installed in]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

impl PythonFlag {
    pub fn path(&self) -> PathBuf {
        self.path_with("torch")
    }

    /// The default is one that has this package, if there is one.
    pub fn path_with(&self, package: &str) -> PathBuf {
        self.python.clone().unwrap_or_else(|| vramscope_launch::default_python(package))
    }
}
