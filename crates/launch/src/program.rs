//! Runs the user's own program.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use vramscope_gpus::VirtualGpu;
use vramscope_guard::Policy;
use vramscope_monitor::Driver;
use vramscope_protocol::variables;
use vramscope_report::{Caveat, CaveatKind, Guard, Report};

use crate::{
    Progress,
    error::{Context, Result},
    runner::Runner,
    scratch::Scratch,
};

#[derive(Clone)]
pub struct Program {
    pub command: Vec<OsString>,
    /// With none, the real device is measured.
    pub gpu: Option<VirtualGpu>,
    /// With none, the best that the system offers.
    pub guard: Option<Guard>,
    /// Stop after this many iterations of the training loop.
    pub steps: Option<u64>,
    /// The seconds to spend, before that, on finding the largest batch.
    pub look_ahead: u32,
    /// Where to save a snapshot with its history.
    pub snapshot: Option<PathBuf>,
    /// Run one rank, which stands for a job of this size.
    pub world_size: Option<u32>,
    /// Which rank of that job to run.
    pub rank: u32,
    /// Load models without their weights.
    pub no_weights: bool,
    pub network: Policy,
    /// Keep the estimated timeline.
    pub trace: bool,
    /// What the program writes at these paths outlasts the guard.
    pub keep: Vec<PathBuf>,
    /// A working tree, and the copy of it at another commit whose code is to run in its place.
    pub other_commit: Option<[PathBuf; 2]>,
}

pub fn is_notebook(word: &OsStr) -> bool {
    Path::new(word).extension().is_some_and(|extension| extension == "ipynb")
}

impl Program {
    /// Those of the whole job.
    pub fn cards(&self) -> u32 {
        self.world_size.or(self.gpu.map(|gpu| gpu.count)).unwrap_or(1)
    }

    pub fn words(&self) -> Vec<String> {
        self.command.iter().map(|word| word.to_string_lossy().into()).collect()
    }

    /// Where the command gives an interpreter a notebook, as it would a script.
    pub(crate) fn place_of_notebook(&self) -> Option<usize> {
        let is_python =
            Path::new(self.command.first()?).file_name()?.as_encoded_bytes().starts_with(b"python");
        let place =
            1 + self.command[1..].iter().position(|word| !word.as_encoded_bytes().starts_with(b"-"))?;
        (is_python && is_notebook(&self.command[place])).then_some(place)
    }

    /// Runs it on the terminal. Adds the run to `report`, however the program ends.
    pub fn run(&self, report: &mut Report, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let mut runner = Runner::new(self, report)?;
        let mut run = runner.run_shown(self, report, progress)?;
        if self.gpu.is_none()
            && run.devices.is_empty()
            && matches!(Driver::open(), Err(vramscope_monitor::Error::NoDriver))
        {
            let message =
                "This machine has no NVIDIA driver. For a virtual card, put --gpu NAME before the command.";
            run.caveats.push(Caveat::decisive(CaveatKind::Environment, message));
        }
        runner.contacts.describe(&mut run);
        report.runs.push(run);
        Ok(())
    }

    pub(crate) fn scratch(&self) -> Result<Scratch> {
        let mut scratch = Scratch::new(self.gpu)?;
        scratch.network = self.network.clone();
        scratch.keep_timeline(self.trace);
        scratch.set(variables::STEPS, self.steps.unwrap_or(0).to_string());
        scratch.set(variables::LOOK_AHEAD, self.look_ahead.to_string());
        if let Some(trees) = &self.other_commit {
            scratch.set(variables::OTHER_COMMIT, serde_json::to_string(trees).to("name the working tree")?);
        }
        if let Some(size) = self.world_size {
            scratch.set(variables::WORLD_SIZE, size.to_string());
            scratch.set(variables::RANK, self.rank.to_string());
            // Whatever the user's shell has left there would be taken for a launcher's word.
            scratch.set("LOCAL_RANK", "-1");
        }
        if self.no_weights {
            let cache = scratch.folder("hub")?;
            scratch.set("HF_HUB_CACHE", &cache);
            scratch.set(variables::NO_WEIGHTS, &cache);
            if let Some(own) = vramscope_guard::hub_cache().and_then(|own| own.canonicalize().ok()) {
                scratch.set(variables::USERS_HUB_CACHE, own);
            }
        }
        Ok(scratch)
    }
}
