mod lines;
mod screen;

use std::{
    fs::OpenOptions,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ArgAction, Args};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use vramscope_monitor::{Card, Driver, Error, host};

use self::screen::Screen;
use crate::{
    flags, outputs,
    status::{Status, bad_input},
};

/// How long a request to stop may go unnoticed.
const TICK: Duration = Duration::from_millis(50);

/// Who holds GPU memory right now?
#[derive(Args)]
pub struct Arguments {
    /// Show only these processes, and stop when they have ended
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Append)]
    pid: Vec<u32>,

    /// The time between samples
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = flags::values::seconds)]
    interval: Duration,

    /// Stop after this long, such as 30 or 10m [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = flags::values::seconds)]
    duration: Option<Duration>,

    /// Add a line of JSON to this file for each sample; `-` or no name is standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    json: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Result<Status> {
        let driver = Driver::open().map_err(|error| match error {
            Error::NoDriver => anyhow!("{error}. `watch` needs a real GPU; `fit` and `run --gpu` do not"),
            error => error.into(),
        })?;
        if let Some(pid) = self.pid.iter().find(|pid| host::command(**pid).is_none()) {
            return Err(bad_input(format!(
                "there is no process {pid}. `vramscope watch` lists those on a card"
            )));
        }
        let stop = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, Arc::clone(&stop))?;
        }
        let is_broken_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
        match self.watch(&driver, &stop) {
            Err(error) if !error.downcast_ref().is_some_and(is_broken_pipe) => Err(error),
            _ => Ok(Status::Done),
        }
    }

    fn watch(&self, driver: &Driver, stop: &AtomicBool) -> Result<()> {
        let json_on_stdout = self.json.as_deref().is_some_and(outputs::is_stdout);
        let mut json: Option<Box<dyn Write>> = match &self.json {
            None => None,
            Some(_) if json_on_stdout => Some(Box::new(io::stdout())),
            Some(path) => {
                Some(Box::new(OpenOptions::new().create(true).append(true).open(path).map_err(|error| {
                    bad_input(format!("cannot write {}: {}. Pick another file", path.display(), error.kind()))
                })?))
            }
        };
        let is_live = io::stdout().is_terminal() && !json_on_stdout;
        let mut screen =
            is_live.then(|| Screen::open(self.interval)).transpose().context("cannot use the terminal")?;

        let started = Instant::now();
        let is_over =
            || stop.load(Ordering::Relaxed) || self.duration.is_some_and(|limit| started.elapsed() >= limit);
        let mut cards = Vec::new();
        loop {
            cards = self.sample(driver, &cards)?;
            let due = Instant::now() + self.interval;
            if let Some(json) = &mut json {
                json.write_all(lines::json(&cards).as_bytes())?;
            }
            match &mut screen {
                Some(screen) => screen.show(&cards)?,
                None if json_on_stdout => {}
                None => cards.iter().try_for_each(|card| {
                    writeln!(io::stdout(), "{}", lines::text(card, started.elapsed()))
                })?,
            }
            while let Some(left) = due.checked_duration_since(Instant::now()).filter(|_| !is_over()) {
                let Some(screen) = &mut screen else {
                    thread::sleep(left.min(TICK));
                    continue;
                };
                if screen.wants_to_quit(left.min(TICK))? {
                    return Ok(());
                }
            }
            if is_over() || (!self.pid.is_empty() && self.pid.iter().all(|pid| host::command(*pid).is_none()))
            {
                return Ok(());
            }
        }
    }

    fn sample(&self, driver: &Driver, previous: &[Card]) -> Result<Vec<Card>> {
        let mut cards = driver.cards()?;
        ensure!(!cards.is_empty(), "the NVIDIA driver sees no card. In a container, pass one in with --gpus");
        // A card that is lost no longer says which it is.
        for card in cards.iter_mut().filter(|card| card.uuid.is_none()) {
            if let Some(before) = previous.iter().find(|before| before.place() == card.place()) {
                (card.uuid, card.name) = (before.uuid.clone(), before.name.clone());
            }
        }
        for processes in cards.iter_mut().filter_map(|card| card.processes.as_mut()) {
            processes.retain(|process| self.pid.is_empty() || self.pid.contains(&process.pid));
            processes.iter_mut().for_each(|process| process.command = host::command(process.pid));
        }
        Ok(cards)
    }
}
