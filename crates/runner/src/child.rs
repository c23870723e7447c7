//! A child process that does not outlive its use.

use std::{
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{self, Command},
    time::Duration,
};

use rustix::process::{Pid, Signal};

use crate::error::{Context, Result};

/// How often a child is looked at.
pub const TICK: Duration = Duration::from_millis(20);

pub struct Child {
    pub process: process::Child,
    leads_group: bool,
}

impl Child {
    /// Starts the user's program, which shares the terminal.
    pub fn in_foreground(command: &mut Command) -> Result<Self> {
        Self::spawn(command, false)
    }

    /// Starts a process that the terminal's signals do not reach, and that ends with all that it started.
    pub fn in_background(command: &mut Command) -> Result<Self> {
        Self::spawn(command.process_group(0), true)
    }

    fn spawn(command: &mut Command, leads_group: bool) -> Result<Self> {
        let end_with_us = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        let process = unsafe { command.pre_exec(end_with_us) }.spawn().to("start the program")?;
        Ok(Self { process, leads_group })
    }

    /// Its exit status as a shell gives it, once it has ended.
    pub fn exit_code(&mut self) -> Result<Option<i32>> {
        let status = self.process.try_wait().to("wait for the program")?;
        Ok(status.map(|status| status.code().unwrap_or(128 + status.signal().unwrap_or(0))))
    }

    pub fn signal(&self, signal: Signal) {
        // It can only fail because the process has just ended.
        let _ = rustix::process::kill_process(Pid::from_child(&self.process), signal);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.leads_group {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        }
        let _ = (self.process.kill(), self.process.wait());
    }
}
