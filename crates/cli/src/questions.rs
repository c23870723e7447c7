//! Answers one question after another for `vramscope.fit`, `plan` and `serve`. The first two share a worker.
//!
//! Each question is the words of a command, with a NUL between them, after a line with their length in bytes. Its
//! output ends with a line that is a NUL. The first error ends the process, as it would the command.

use std::{
    ffi::OsStr,
    io::{self, Read, Write},
    iter,
    os::unix::ffi::OsStrExt,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::Result;
use clap::Parser;
use vramscope_plan::IdleWorker;

use crate::{Cli, logging, status::Status};

pub const ARGUMENT: &str = "--answer";
/// How often it looks for a signal while it waits.
const TICK: Duration = Duration::from_millis(500);

pub fn main() -> Result<Status> {
    let ((sender, questions), mut idle) = (mpsc::channel(), None::<IdleWorker>);
    thread::spawn(move || iter::from_fn(read_question).try_for_each(|words| sender.send(words)));
    while !idle.as_mut().is_some_and(IdleWorker::is_interrupted) {
        let words = match questions.recv_timeout(TICK) {
            Ok(words) => words,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => break,
        };
        let cli = Cli::try_parse_from(words.split(|&byte| byte == 0).map(OsStr::from_bytes));
        let cli = cli.unwrap_or_else(|error| {
            drop(idle.take());
            error.exit()
        });
        logging::start(cli.verbose);
        let status = cli.command.run(&mut idle)?;
        if cli.verbose || vramscope_launch::was_interrupted() {
            return Ok(status);
        }
        io::stdout().write_all(b"\0\n")?;
    }
    Ok(Status::Done)
}

fn read_question() -> Option<Vec<u8>> {
    let length = io::stdin().lines().next()?.ok()?;
    let mut words = vec![0; length.parse().ok()?];
    io::stdin().read_exact(&mut words).ok().map(|()| words)
}
