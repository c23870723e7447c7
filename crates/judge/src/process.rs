//! Who one process was, and how it ended.

use std::fmt;

use vramscope_protocol::journal::{Entry, Failure};
use vramscope_record::Record;

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub rank: Option<u32>,
    pub local_rank: Option<u32>,
    pub machine: u32,
    pub used_gpu: bool,
    /// Whether it is one that `multiprocessing` ends when it has no more use for it, as it does a pool's.
    pub is_daemon: bool,
    /// Whether it is a line of Python that was given with `-c`, as scripts do to try an import.
    pub is_one_liner: bool,
    /// Whether it compiles kernels for `torch.compile`. It starts CUDA only to ask about the card, inherits its
    /// parent's rank, and may be killed as that ends. Its errors reach the parent, so its own end says nothing.
    pub is_compile_worker: bool,
    /// Whether it schedules the work of an inference engine's ranks, which end when it does.
    pub is_engine: bool,
    /// Whether an allocation failed, though the program may have gone on.
    pub ran_out: bool,
    /// Whether `--steps` ended it.
    pub stopped: bool,
    /// The errors that nothing caught.
    pub failures: Vec<Failure>,
    /// An error that it printed or exited on, after which it allocated nothing.
    pub last_error: Option<Failure>,
    /// Work that it made ready for, and never did.
    pub undone: Option<String>,
    /// Whether that was only a model that it loaded.
    pub only_loaded: bool,
    pub end: End,
    /// When it began and ended, on the records' clock.
    pub life: std::ops::Range<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum End {
    Exited(i32),
    /// By SIGTERM.
    Terminated,
    /// It was killed, or crashed in native code.
    #[default]
    Missing,
}

impl Process {
    pub fn of(record: &Record) -> Self {
        let mut devices = record.summary.devices.iter();
        let used_gpu = devices.any(|counts| {
            counts.allocations > 0 || counts.ledger_peaks.with_managed > counts.ledger_peaks.nccl
        });
        let mut process = Self { used_gpu, life: 0..u64::MAX, ..Self::default() };
        for entry in &record.entries {
            match *entry {
                Entry::Began { at } => process.life.start = at,
                Entry::Exited { status, at } => (process.end, process.life.end) = (End::Exited(status), at),
                Entry::Terminated { at } => (process.end, process.life.end) = (End::Terminated, at),
                Entry::Process { rank, local_rank, is_daemon, is_one_liner, is_compile_worker, .. } => {
                    process =
                        Self { rank, local_rank, is_daemon, is_one_liner, is_compile_worker, ..process };
                }
                Entry::Card { .. } => process.used_gpu = true,
                Entry::Engine(_) => process.is_engine = true,
                Entry::Oom { .. } => process.ran_out = true,
                Entry::Stopped => process.stopped = true,
                Entry::Undone { has_optimizer, wanted_data } => {
                    process.undone = Some(crate::words::undone(has_optimizer).into());
                    process.only_loaded = !has_optimizer && !wanted_data;
                }
                // What else goes wrong as it unwinds from being stopped is not the program's doing.
                Entry::Failed(ref failure) | Entry::LastError(ref failure)
                    if process.stopped && !failure.out_of_memory => {}
                Entry::Failed(ref failure) => process.failures.push(failure.clone()),
                Entry::LastError(ref failure) => process.last_error = Some(failure.clone()),
                _ => {}
            }
        }
        process
    }

    pub fn errors_mut(&mut self) -> impl Iterator<Item = &mut Failure> {
        self.failures.iter_mut().chain(&mut self.last_error)
    }

    /// Whether other processes may be waiting for work that it will never do.
    pub fn has_left_others_waiting(&self, is_alive: bool) -> bool {
        let was_ended_by_its_pool = self.is_daemon && self.end == End::Terminated;
        self.stopped
            || !self.failures.is_empty()
            || !(is_alive || was_ended_by_its_pool || self.end == End::Exited(0))
    }
}

/// For the log.
impl fmt::Display for Process {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Some(rank) = self.rank {
            write!(out, "rank {rank}, ")?;
        }
        write!(out, "{} the GPU, ", if self.used_gpu { "used" } else { "never used" })?;
        match self.end {
            End::Exited(status) => write!(out, "ended with status {status}")?,
            End::Terminated => write!(out, "was ended by SIGTERM")?,
            End::Missing => write!(out, "was killed")?,
        }
        self.failures.iter().chain(&self.last_error).try_for_each(|error| write!(out, "; {}", error.message))
    }
}
