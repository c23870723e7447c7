//! A Python process that answers requests. [`vramscope_protocol::worker`] has the messages.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use vramscope_judge::{Contacts, Ending, Findings, describe_exit};
use vramscope_protocol::{
    job::Resolved,
    worker::{Reply, Request, Role},
};
use vramscope_report::{Guard, Run};

use crate::{
    child::Child,
    error::{Error, Result},
    guard::Guarded,
    interrupts::Interrupts,
    line::Line,
    python,
    scratch::Scratch,
    supervise::Supervisor,
};

pub struct Worker {
    child: Child,
    line: Line,
    interrupts: Interrupts,
    python: PathBuf,
    guarded: Guarded,
    pub scratch: Scratch,
}

impl Worker {
    /// Starts a worker that has the scratch folder's libraries and agent.
    pub fn start(python: &Path, role: Role, scratch: Scratch, guard: Guard) -> Result<Self> {
        let python = python::locate(python.as_os_str())?;
        Self::spawn(Guarded::new(guard, &scratch, python.as_os_str())?, python, role, scratch)
    }

    /// Starts a worker with nothing preloaded and no hooks, which would cost time.
    pub fn start_bare(python: &Path, role: Role, scratch: Scratch) -> Result<Self> {
        let python = python::locate(python.as_os_str())?;
        let mut command = Command::new(&python);
        command.envs(scratch.variables());
        Self::spawn(Guarded::not(command), python, role, scratch)
    }

    fn spawn(mut guarded: Guarded, python: PathBuf, role: Role, scratch: Scratch) -> Result<Self> {
        let (interrupts, role): (_, &str) = (Interrupts::catch()?, role.into());
        log::info!("starting the {role} worker in {python:?}");
        let command = guarded.command.arg(scratch.script("worker")).arg(role);
        // Asking the CUDA runtime whether there is a card would break CUDA in every child that is forked.
        command.env("PYTORCH_NVML_BASED_CUDA_CHECK", "1").env("TOKENIZERS_PARALLELISM", "false");
        // With `kernels` installed, transformers would fetch other code from the Hub for a model that it loads.
        command.env("USE_HUB_KERNELS", "0");
        let mut command = guarded.kept(None)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(scratch.stderr().create()?);
        let mut child = Child::in_background(&mut command)?;

        let line = Line::to(&mut child.process, scratch.stderr());
        Ok(Self { child, line, interrupts, scratch, python, guarded })
    }

    pub fn is_interrupted(&mut self) -> bool {
        self.interrupts.any()
    }

    pub fn send(&mut self, request: &Request) -> Result<()> {
        self.line.send(request)
    }

    /// The next reply, or `None` once the worker has closed its output. One that ends the worker is an error.
    pub fn try_receive(&mut self) -> Result<Option<Reply>> {
        self.line.wait(|| self.interrupts.any()).map_err(|error| blame_space(error, &self.scratch))
    }

    pub fn receive(&mut self) -> Result<Reply> {
        self.try_receive()?.ok_or_else(|| self.cause_of_death())
    }

    /// Sends the first request, and waits until the worker has built the model.
    pub fn set_up(&mut self, request: &Request) -> Result<Resolved> {
        self.set_up_again(request)?.ok_or_else(|| self.cause_of_death())
    }

    /// Says that there are no more requests, and lets the worker end by itself.
    pub(crate) fn close(mut self) -> Result<()> {
        self.line.close();
        self.try_receive()?.map_or(Ok(()), |reply| Err(self.unexpected(&reply)))
    }

    /// For a worker that starts processes of its own: lets `talk` use the line, and waits until they have all ended
    /// or stalled. Gives what `talk` gave unless the worker ended first, what they recorded, and what they sent.
    pub fn run_to_end<T: Send>(
        mut self,
        talk: impl FnOnce(&mut Line) -> Result<T> + Send,
    ) -> Result<(Option<T>, Findings, Ending, Contacts)> {
        let supervisor = Supervisor {
            scratch: &self.scratch,
            exit_file: PathBuf::new(),
            has_terminal: false,
            allowance: None,
        };
        let (answer, ending) = thread::scope(|scope| {
            let talker = scope.spawn(|| {
                let answer = talk(&mut self.line);
                self.line.close();
                answer
            });
            let ending = supervisor.wait(&mut self.child, &mut self.interrupts, &mut |_| ());
            // Whatever still had the line open would keep the talker waiting.
            let _ = self.child.end();
            (talker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), ending)
        });
        let (ending, mirror) = (ending?, self.guarded.mirror());
        let reply = match answer {
            _ if self.interrupts.has_any() => return Err(Error::Interrupted),
            Err(Error::Interrupted) => None,
            other => Some(other.map_err(|error| blame_space(error, &self.scratch))?),
        };
        let mut findings =
            self.scratch.findings(&self.scratch.records_folder(), self.scratch.gpu(), mirror)?;
        findings.last_line = self.scratch.stderr().last_line();
        let contacts = self.finish(&mut findings.run)?;
        Ok((reply, findings, ending, contacts))
    }

    /// Ends the worker, and adds to `run` what its guard could not keep.
    pub fn finish(self, run: &mut Run) -> Result<Contacts> {
        drop(self.child);
        self.guarded.finish(&self.scratch, run)
    }

    /// Has a worker with no file guard drop its model, to wait for another. Gives what it has sent so far.
    pub fn rest(&mut self) -> Result<Contacts> {
        self.send(&Request::Forget)?;
        // A worker that cannot start afresh ends here.
        while !matches!(self.try_receive()?, None | Some(Reply::Idle)) {}
        self.guarded.take_contacts(&self.scratch)
    }

    /// Like [`Self::set_up`], after [`Self::rest`]. Gives `None` if the worker has ended, as a stale one does.
    pub fn set_up_again(&mut self, request: &Request) -> Result<Option<Resolved>> {
        self.send(request)?;
        match self.try_receive()? {
            Some(Reply::Ready { resolved }) => Ok(Some(*resolved)),
            Some(other) => Err(self.unexpected(&other)),
            None => Ok(None),
        }
    }

    pub fn unexpected(&self, reply: &Reply) -> Error {
        self.line.unexpected(reply)
    }

    pub fn internal_error(&self, message: &str) -> Error {
        self.line.internal_error(message)
    }

    /// Why the worker closed its output with no reply.
    pub(crate) fn cause_of_death(&mut self) -> Error {
        if self.scratch.has_been_full() {
            return self.scratch.full();
        } else if let Err(error) = self.scratch.findings(&self.scratch.records_folder(), None, None) {
            return error;
        }
        let stderr = self.scratch.stderr();
        let ending = self.child.end().map_or("it gave no reason".into(), describe_exit);
        Error::Setup(format!(
            "{} ended before its work was done ({}). What it printed is {}. It must be Python 3.10 or later; \
             --python picks another",
            self.python.display(),
            stderr.last_line().unwrap_or(ending),
            stderr.keep()
        ))
    }
}

/// A worker that fails with a full scratch folder has probably failed for that.
fn blame_space(error: Error, scratch: &Scratch) -> Error {
    if !matches!(error, Error::Interrupted) && scratch.has_been_full() { scratch.full() } else { error }
}
