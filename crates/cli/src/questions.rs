//! Answers one `fit` after another for `vramscope.fit()`, with one worker.
//!
//! Each question is the words of a command, with a NUL between them, after a line with their length in bytes. Its
//! output ends with a line that is a NUL. The first error ends the process, as it would the command.

use std::{
    ffi::OsStr,
    io::{self, BufRead, Read, Write},
    os::unix::ffi::OsStrExt,
};

use anyhow::{Result, bail};
use clap::Parser;

use crate::{Cli, Command, logging, status::Status};

pub const ARGUMENT: &str = "--answer";

pub fn main() -> Result<Status> {
    let (mut input, mut idle) = (io::stdin().lock(), None);
    while let Some(length) = input.by_ref().lines().next() {
        let mut words = vec![0; length?.parse()?];
        input.read_exact(&mut words)?;
        let cli = Cli::parse_from(words.split(|&byte| byte == 0).map(OsStr::from_bytes));
        let Command::Fit(arguments) = cli.command else { bail!("only `fit` is answered here") };
        logging::start(cli.verbose);
        let status = arguments.run(&mut idle)?;
        if cli.verbose || vramscope_launch::was_interrupted() {
            return Ok(status);
        }
        io::stdout().write_all(b"\0\n")?;
    }
    Ok(Status::Done)
}
