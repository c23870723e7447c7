//! What a run did on the network, a line of JSON for each event.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    sync::{Mutex, PoisonError},
};

use vramscope_protocol::network::Event;

const FILE: &str = "log";

pub struct Log(Mutex<(File, HashSet<String>)>);

impl Log {
    pub fn create(folder: &Path) -> io::Result<Self> {
        Ok(Self(Mutex::new((
            File::options().create(true).append(true).open(folder.join(FILE))?,
            HashSet::new(),
        ))))
    }

    /// Adds an event, unless it is a repeat.
    pub fn add(&self, event: &Event) -> io::Result<()> {
        let line = serde_json::to_string(event)? + "\n";
        let (file, written) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if file.metadata()?.len() == 0 {
            written.clear();
        }
        if !written.contains(&line) {
            file.write_all(line.as_bytes())?;
            written.insert(line);
        }
        Ok(())
    }
}

/// The events that were logged in the folder of some [`Rules`](crate::Rules). It leaves the log empty.
pub fn take_log(folder: &Path) -> io::Result<Vec<Event>> {
    let log = match fs::read_to_string(folder.join(FILE)) {
        // The command was never started.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        log => log?,
    };
    File::create(folder.join(FILE))?;
    // A line is cut short only by a full disk, and then its event did not happen.
    Ok(log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}
