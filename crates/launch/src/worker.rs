//! A Python process that answers requests. [`vramscope_protocol::worker`] has the messages.

use std::{
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
};

use vramscope_judge::{Bug, Contacts, Ending, Findings, caveat_of, describe_exit};
use vramscope_protocol::{
    job::Resolved,
    worker::{Reply, Request, Role},
};
use vramscope_report::{Guard, Run};

use crate::{
    child::{Child, TICK},
    error::{Context, Error, Result},
    guard::Guarded,
    interrupts::Interrupts,
    python,
    scratch::Scratch,
    supervise::Supervisor,
};

pub struct Worker {
    child: Child,
    lines: Receiver<Vec<u8>>,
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
        let command = guarded.command.arg(scratch.worker_script()).arg(role);
        // Asking the CUDA runtime whether there is a card would break CUDA in every child that is forked.
        command.env("PYTORCH_NVML_BASED_CUDA_CHECK", "1").env("TOKENIZERS_PARALLELISM", "false");
        // With `kernels` installed, transformers would fetch other code from the Hub for a model that it loads.
        command.env("USE_HUB_KERNELS", "0");
        let mut command = guarded.kept(None)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(scratch.stderr().create()?);
        let mut child = Child::in_background(&mut command)?;

        let (sender, lines) = mpsc::channel();
        if let Some(output) = child.process.stdout.take() {
            let mut lines = BufReader::new(output).split(b'\n').map_while(|line| line.ok());
            thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        }
        Ok(Self { child, lines, interrupts, scratch, python, guarded })
    }

    pub fn is_interrupted(&mut self) -> bool {
        self.interrupts.any()
    }

    pub fn send(&mut self, request: &Request) -> Result<()> {
        let line = serde_json::to_string(request).to("write a request")?;
        log::debug!("request: {line:.2000}");
        // If the worker has died, `receive` says why.
        let _ = self.child.process.stdin.as_mut().map(|input| writeln!(input, "{line}"));
        Ok(())
    }

    /// The next reply, or `None` once the worker has closed its output. One that ends the worker is an error.
    pub fn try_receive(&mut self) -> Result<Option<Reply>> {
        let line = loop {
            match self.lines.recv_timeout(TICK) {
                // A start-up script of the interpreter may print lines of its own.
                Ok(line) if line.starts_with(b"{\"type\"") => break line,
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                _ if self.interrupts.any() => return Err(Error::Interrupted),
                _ => {}
            }
        };
        log::debug!("reply: {:.2000}", String::from_utf8_lossy(&line));
        match serde_json::from_slice(&line) {
            Ok(Reply::Refused { .. } | Reply::Unusable { .. } | Reply::Crashed { .. })
                if self.scratch.has_been_full() =>
            {
                Err(self.scratch.full())
            }
            Ok(Reply::Refused { message }) => Err(Error::Input(message)),
            Ok(Reply::Unusable { message }) => Err(Error::Setup(message)),
            Ok(Reply::CannotRun { fact }) => Err(Error::Setup(caveat_of(&fact).message)),
            Ok(Reply::Crashed { message }) => Err(self.internal_error(&message)),
            Ok(reply) => Ok(Some(reply)),
            Err(error) => Err(self.internal_error(&format!("a reply cannot be read: {error}"))),
        }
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
        drop(self.child.process.stdin.take());
        self.try_receive()?.map_or(Ok(()), |reply| Err(self.unexpected(&reply)))
    }

    /// For a worker that has one request, and starts processes of its own: waits until they have all ended or
    /// stalled. Gives its reply if it made one, what they recorded, and what they sent.
    pub fn run_to_end(mut self, request: &Request) -> Result<(Option<Reply>, Findings, Ending, Contacts)> {
        self.send(request)?;
        let supervisor = Supervisor {
            scratch: &self.scratch,
            exit_file: PathBuf::new(),
            has_terminal: false,
            allowance: None,
        };
        let ending = supervisor.wait(&mut self.child, &mut self.interrupts, &mut |_| ())?;
        if self.interrupts.has_any() {
            return Err(Error::Interrupted);
        }
        let (reply, mirror) = (self.try_receive()?, self.guarded.mirror());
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

    /// The error for a reply that does not answer the request.
    pub fn unexpected(&self, reply: &Reply) -> Error {
        self.internal_error(&format!("a reply is out of turn: {reply:?}"))
    }

    /// The error for a fault in vramscope's own code. It keeps what the worker printed.
    pub fn internal_error(&self, message: &str) -> Error {
        Error::Internal(Bug { message: message.into(), traceback: self.scratch.stderr().keep() })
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
