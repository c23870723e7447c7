//! Starts the worker, or takes the one that an earlier question left.

use std::path::PathBuf;

use vramscope_gpus::VirtualGpu;
use vramscope_guard::Policy;
use vramscope_launch::{Result, Scratch, Worker};
use vramscope_protocol::{
    job::Resolved,
    worker::{Request, Role},
};
use vramscope_report::Guard;

/// A worker that has done its imports, and waits for another question.
pub struct IdleWorker {
    pub(super) worker: Worker,
    pub(super) settings: Settings,
}

impl IdleWorker {
    pub fn is_interrupted(&mut self) -> bool {
        self.worker.is_interrupted()
    }
}

/// What a worker is started with, and cannot change.
#[derive(PartialEq)]
pub(super) struct Settings {
    pub python: PathBuf,
    pub guard: Guard,
    pub network: Policy,
    pub trace: bool,
    pub tf32: bool,
    pub allocator: Option<String>,
}

impl Settings {
    /// A worker that has built the model: the `idle` one if it suits and is not stale, or else a new one.
    pub fn set_up(
        &self,
        idle: Option<IdleWorker>,
        machine: VirtualGpu,
        build: &Request,
    ) -> Result<(Worker, Resolved)> {
        if let Some(IdleWorker { mut worker, .. }) = idle.filter(|idle| idle.settings == *self)
            && let Some(resolved) = worker.set_up_again(build)?
        {
            return Ok((worker, resolved));
        }
        let mut worker = self.start(machine)?;
        worker.set_up(build).map(|resolved| (worker, resolved))
    }

    fn start(&self, machine: VirtualGpu) -> Result<Worker> {
        let mut scratch = Scratch::new(Some(machine))?;
        scratch.network = self.network.clone();
        scratch.keep_timeline(self.trace);
        if self.tf32 {
            scratch.set("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1");
        }
        scratch.set_allocator(self.allocator.as_deref());
        Worker::start(&self.python, Role::Fit, scratch, self.guard)
    }
}
