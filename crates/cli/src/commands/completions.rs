use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;

use crate::{outputs, status::Status};

/// Print the script that completes commands, flags and cards in a shell
#[derive(Args)]
#[command(after_help = "For bash, add this line to ~/.bashrc: source <(vramscope completions bash)")]
pub struct Arguments {
    shell: Shell,
}

impl Arguments {
    pub fn run(self, mut command: Command) -> Result<Status> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "vramscope", &mut script);
        outputs::print(&String::from_utf8(script)?)?;
        Ok(Status::Done)
    }
}
