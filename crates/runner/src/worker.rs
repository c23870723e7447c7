//! One of the agent's modules, running in an interpreter and speaking lines of JSON.

use std::{
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use vramscope_report::{Guard, Run};

use crate::{
    assemble::Findings,
    child::{Child, TICK},
    error::{Context, Error, Result},
    guard::Guarded,
    interrupts::Interrupts,
    job::Resolved,
    keeper, python,
    stage::{Stage, read_records},
};

pub struct Worker<'a> {
    child: Child,
    lines: Receiver<String>,
    stage: &'a Stage,
    python: PathBuf,
    guarded: Guarded,
}

impl<'a> Worker<'a> {
    /// Starts a worker that has the stage's libraries and agent.
    pub fn start(python: &Path, module: &str, stage: &'a Stage, guard: Guard) -> Result<Self> {
        let python = python::locate(python.as_os_str())?;
        Self::spawn(Guarded::new(guard, stage, python.as_os_str())?, python, module, stage)
    }

    /// Starts a worker with nothing preloaded and no hooks, which would cost time.
    pub fn start_bare(python: &Path, module: &str, stage: &'a Stage) -> Result<Self> {
        let python = python::locate(python.as_os_str())?;
        let mut command = Command::new(&python);
        command.envs(stage.variables());
        Self::spawn(Guarded::not(command), python, module, stage)
    }

    fn spawn(mut guarded: Guarded, python: PathBuf, module: &str, stage: &'a Stage) -> Result<Self> {
        let log = stage.log()?;
        let command = guarded.command.arg(stage.entry_script()).arg(module);
        // Asking the CUDA runtime whether there is a card would break CUDA in every child that is forked.
        command.env("PYTORCH_NVML_BASED_CUDA_CHECK", "1").env("TOKENIZERS_PARALLELISM", "false");
        // With `kernels` installed, transformers would fetch other code from the Hub for a model that it loads.
        command.env("USE_HUB_KERNELS", "0");
        let mut command = keeper::around(command, None)?;
        let mut child =
            Child::in_background(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log))?;

        let (sender, lines) = mpsc::channel();
        if let Some(output) = child.process.stdout.take() {
            thread::spawn(move || {
                BufReader::new(output).lines().map_while(|line| sender.send(line.ok()?).ok()).count()
            });
        }
        Ok(Self { child, lines, stage, python, guarded })
    }

    pub fn send(&mut self, request: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(request).to("write a request")?;
        // If the worker has died, `receive` says why.
        let _ = self.child.process.stdin.as_mut().map(|input| writeln!(input, "{line}"));
        Ok(())
    }

    /// The next reply, or `None` once the worker has closed its output.
    pub fn try_receive<T: DeserializeOwned>(&mut self, interrupts: &mut Interrupts) -> Result<Option<T>> {
        loop {
            match self.lines.recv_timeout(TICK) {
                // A start-up script of the interpreter may print lines of its own.
                Ok(line) if line.starts_with("{\"") => {
                    return serde_json::from_str(&line).map(Some).to("understand the Python worker");
                }
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                _ if interrupts.any() => return Err(Error::Interrupted),
                _ => {}
            }
        }
    }

    pub fn receive<T: DeserializeOwned>(&mut self, interrupts: &mut Interrupts) -> Result<T> {
        self.try_receive(interrupts)?.ok_or_else(|| self.cause_of_death())
    }

    /// Sends the first request, and waits until the worker has built the model.
    pub fn set_up(&mut self, request: &impl Serialize, interrupts: &mut Interrupts) -> Result<Resolved> {
        #[derive(Deserialize)]
        #[serde(tag = "reply", rename_all = "snake_case")]
        enum Reply {
            Ready(Box<Resolved>),
            Refused { message: String },
            Unusable { message: String },
        }
        self.send(request)?;
        match self.receive(interrupts)? {
            Reply::Ready(resolved) => Ok(*resolved),
            Reply::Refused { message } => Err(Error::Input(message)),
            Reply::Unusable { message } => Err(Error::Setup(message)),
        }
    }

    /// Ends the worker, and adds what its guard saw to `run`.
    pub fn finish(self, run: &mut Run) -> Result<()> {
        drop(self.child);
        self.guarded.finish(self.stage, run)
    }

    pub fn cause_of_death(&self) -> Error {
        let recorded = read_records(&self.stage.records_folder());
        if let Err(error) = recorded.and_then(|records| Findings::gather(&records, None, None)) {
            return error;
        }
        let last_words = self.stage.last_words().unwrap_or("it gave no reason".into());
        Error::Setup(format!(
            "{} ended before its work was done ({last_words}). It must be Python 3.10 or later; --python picks \
             another",
            self.python.display()
        ))
    }
}
