//! The pipes to a worker: requests go to its standard input, and replies come from its output.

use std::{
    io::{BufRead, BufReader, Write},
    process::{self, ChildStdin},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
};

use vramscope_judge::{Bug, caveat_of};
use vramscope_protocol::worker::{Reply, Request};

use crate::{
    child::TICK,
    error::{Context, Error, Result},
    stderr::StderrFile,
};

pub struct Line {
    input: Option<ChildStdin>,
    replies: Receiver<Vec<u8>>,
    stderr: StderrFile,
}

impl Line {
    pub(crate) fn to(process: &mut process::Child, stderr: StderrFile) -> Self {
        let (sender, replies) = mpsc::channel();
        if let Some(output) = process.stdout.take() {
            let lines = BufReader::new(output).split(b'\n').map_while(|line| line.ok());
            // A start-up script of the interpreter may print lines of its own.
            let mut lines = lines.filter(|line| line.starts_with(b"{\"type\""));
            thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        }
        Self { input: process.stdin.take(), replies, stderr }
    }

    pub fn send(&mut self, request: &Request) -> Result<()> {
        let line = serde_json::to_string(request).to("write a request")? + "\n";
        log::log!(level(matches!(request, Request::Turn(_))), "request: {:.2000}", line.trim_end());
        // If the worker has died, the next reply says why.
        let _ = self.input.as_mut().map(|input| input.write_all(line.as_bytes()));
        Ok(())
    }

    /// Says that there are no more requests.
    pub(crate) fn close(&mut self) {
        self.input = None;
    }

    /// The next reply, or `None` once the worker has closed its output. One that ends the worker is an error.
    pub(crate) fn wait(&mut self, mut is_interrupted: impl FnMut() -> bool) -> Result<Option<Reply>> {
        let line = loop {
            match self.replies.recv_timeout(TICK) {
                Ok(line) => break line,
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(_) if is_interrupted() => return Err(Error::Interrupted),
                Err(_) => {}
            }
        };
        let reply = serde_json::from_slice(&line);
        log::log!(
            level(matches!(reply, Ok(Reply::Turned(_)))),
            "reply: {:.4000}",
            String::from_utf8_lossy(&line)
        );
        match reply {
            Ok(Reply::Refused { message }) => Err(Error::Input(message)),
            Ok(Reply::Unusable { message }) => Err(Error::Setup(message)),
            Ok(Reply::CannotRun { fact }) => Err(Error::Setup(caveat_of(&fact).message)),
            Ok(Reply::Crashed { message }) => Err(self.internal_error(&message)),
            Ok(reply) => Ok(Some(reply)),
            Err(error) => Err(self.internal_error(&format!("a reply cannot be read: {error}"))),
        }
    }

    /// For a worker that another thread supervises. If it has ended, its records say why.
    pub fn receive(&mut self) -> Result<Reply> {
        self.wait(|| false)?.ok_or(Error::Interrupted)
    }

    /// The error for a reply that does not answer the request.
    pub fn unexpected(&self, reply: &Reply) -> Error {
        self.internal_error(&format!("a reply is out of turn: {reply:?}"))
    }

    /// The error for a fault in vramscope's own code. It keeps what the worker printed.
    pub fn internal_error(&self, message: &str) -> Error {
        Error::Internal(Bug { message: message.into(), traceback: self.stderr.keep() })
    }
}

/// A benchmark has thousands of turns.
fn level(is_a_turn: bool) -> log::Level {
    if is_a_turn { log::Level::Trace } else { log::Level::Debug }
}
