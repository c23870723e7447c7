use clap::Args;
use vramscope_guard::{Host, Policy};
use vramscope_report::Guard;

#[derive(Args)]
#[command(next_help_heading = "Guard")]
pub struct GuardFlags {
    /// Let a dry run send anything to this host, HOST:PORT or Unix socket; '*' is all. Others can only be read
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow_host: Vec<Host>,

    /// Refuse reads too: it reaches nothing but its own processes. Models must be local, or in the Hub's cache
    #[arg(long, conflicts_with = "allow_host")]
    offline: bool,

    /// Let a dry run really change files. Checkpoints that it saves hold no real weights
    #[arg(long)]
    allow_writes: bool,
}

impl GuardFlags {
    /// The file guard that is asked for. With none, it is the best that the system offers.
    pub fn files(&self) -> Option<Guard> {
        self.allow_writes.then_some(Guard::None)
    }

    pub fn network(&self) -> Policy {
        Policy { offline: self.offline, allowed: self.allow_host.clone(), ..Policy::default() }
    }
}
