//! The `vramscope` command.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("vramscope runs on 64-bit Linux only. Use WSL 2 on Windows, or a Linux container on macOS.");

mod commands;
mod flags;
mod inputs;
mod logging;
mod outputs;
mod progress;
mod questions;
mod results;
mod status;

use std::{env, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use vramscope_guard::kept;
use vramscope_launch::keeper;
use vramscope_plan::IdleWorker;

use crate::status::Status;

/// GPU memory for PyTorch: will it fit, why did it run out, how fast will it be, and how many can it serve.
#[derive(Parser)]
#[command(name = "vramscope", version, args_override_self = true, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Log what is being done to standard error, and keep what hidden processes print
    #[arg(long, global = true, help_heading = "Diagnosis")]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    Fit(commands::fit::Arguments),
    Run(commands::run::Arguments),
    Plan(commands::plan::Arguments),
    Serve(commands::serve::Arguments),
    Bench(commands::bench::Arguments),
    Explain(commands::explain::Arguments),
    Diff(commands::diff::Arguments),
    Gate(commands::gate::Arguments),
    Watch(commands::watch::Arguments),
    Gpus(commands::gpus::Arguments),
    Doctor(commands::doctor::Arguments),
    Completions(commands::completions::Arguments),
}

impl Command {
    fn run(self, idle: &mut Option<IdleWorker>) -> anyhow::Result<Status> {
        match self {
            Self::Fit(arguments) => arguments.run(idle),
            Self::Run(arguments) => arguments.run(),
            Self::Plan(arguments) => arguments.run(idle),
            Self::Serve(arguments) => arguments.run(),
            Self::Bench(arguments) => arguments.run(),
            Self::Explain(arguments) => arguments.run(),
            Self::Diff(arguments) => arguments.run(),
            Self::Gate(arguments) => arguments.run(),
            Self::Watch(arguments) => arguments.run(),
            Self::Gpus(arguments) => arguments.run(),
            Self::Doctor(arguments) => arguments.run(),
            Self::Completions(arguments) => arguments.run(Cli::command()),
        }
    }
}

fn main() -> ExitCode {
    logging::report_panics();
    let mut arguments = env::args_os().skip(1);
    match arguments.next().unwrap_or_default().to_str() {
        Some(vramscope_guard::HELPER_ARGUMENT) => return vramscope_guard::enter(arguments),
        Some(kept::COPIER_ARGUMENT) => return kept::copy_out(arguments),
        Some(keeper::ARGUMENT) => return keeper::main(arguments),
        Some(questions::ARGUMENT) => return questions::main().unwrap_or_else(status::report_error).into(),
        _ => {}
    }
    let cli = Cli::parse();
    logging::start(cli.verbose);
    cli.command.run(&mut None).unwrap_or_else(status::report_error).into()
}
