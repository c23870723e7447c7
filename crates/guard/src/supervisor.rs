//! Judges the system calls with which a dry run could change what is outside it.
//!
//! A seccomp filter stops each such call, in every process of the run, until a thread of this process has
//! answered it. So it holds for any language or library, and needs no privileges and no namespace. It prevents
//! accidents, and is no defence against a program that changes a call's arguments while they are judged.

use std::{
    io,
    path::PathBuf,
    process::{Child, Command},
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::{
    files::calls::{self, Files},
    network::{self, Network, Policy},
    syscalls::{Answer, Call, Listener},
};

#[derive(Serialize, Deserialize)]
pub struct Rules {
    /// Where the log is kept, and where the run's processes leave their notes.
    pub folder: PathBuf,
    pub network: Policy,
    /// Under Landlock: the trees that the run may change.
    pub writable: Option<Vec<PathBuf>>,
}

/// Keep it until every process of the run has ended. It then completes the log, and clears up.
pub struct Supervisor(Arc<Mutex<Judges>>);

struct Judges {
    network: Network,
    files: Option<Files>,
}

impl Supervisor {
    /// Starts a command under the rules.
    pub fn spawn(rules: Rules, command: &mut Command) -> io::Result<(Self, Child)> {
        let network = Network::new(rules.folder, rules.network, command)?;
        let files = rules.writable.map(Files::new);
        let traps: Vec<_> =
            network::TRAPS.into_iter().chain(files.iter().flat_map(|_| calls::traps())).collect();
        let (listener, child) = Listener::around(&traps, || command.spawn())?;
        // The proxy needs two descriptors for each connection of any process. The command keeps its own limit.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

        let judges = Arc::new(Mutex::new(Judges { network, files }));
        let supervisor = Self(judges.clone());
        // If this thread ends, every call that it would have judged fails.
        thread::spawn(move || {
            listener.serve(|call| judges.lock().unwrap_or_else(PoisonError::into_inner).judge(call))
        });
        Ok((supervisor, child?))
    }
}

impl Judges {
    fn judge(&mut self, call: &Call) -> io::Result<Answer> {
        if let Some(files) = &mut self.files {
            files.check(call)?;
        }
        self.network.judge(call)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let mut judges = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        judges.network.finish();
        judges.files.iter().for_each(Files::remove_new);
    }
}
