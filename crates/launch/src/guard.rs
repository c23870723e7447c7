//! Chooses a guard, and puts a command under it.

use std::{env, ffi::OsStr, path::Path, process::Command, sync::LazyLock};

use vramscope_guard::{FileGuard, Policy, Rules, Trial};
use vramscope_judge::{Closure, Contacts};
use vramscope_protocol::{network::Event, variables};
use vramscope_report::{Caveat, CaveatKind, Guard, Run};

use crate::{
    error::{Context, Error, Result},
    keeper,
    scratch::Scratch,
};

/// Has the Hub's client download over plain HTTPS. Xet's client may not trust the guard's certificates.
const NO_XET: &str = "HF_HUB_DISABLE_XET";

/// Whether this process can judge the system calls of what it starts, and if not, why.
static SUPPORT: LazyLock<std::result::Result<(), String>> = LazyLock::new(vramscope_guard::check_support);

/// Why nothing would judge them. In a run within a run, the outer one does.
pub(crate) fn unsupervised() -> Option<&'static str> {
    SUPPORT.as_ref().err().filter(|_| env::var_os(variables::NETWORK).is_none()).map(String::as_str)
}

/// Fails if the system cannot keep a program to this policy.
pub fn check_network(policy: &Policy) -> Result<()> {
    unsupervised().filter(|_| !policy.allows_all()).map_or(Ok(()), |why| Err(Error::OpenNetwork(why)))
}

/// The file guard that is asked for if it works, or else the best that does.
pub fn choose(wanted: Option<Guard>) -> Result<Guard> {
    if wanted == Some(Guard::None) {
        return Ok(Guard::None);
    }
    let (mut last_resort, mut reasons) = (None, Vec::new());
    for guard in wanted.map_or(vec![Guard::Overlay, Guard::Landlock], |guard| vec![guard]) {
        let trial = match unsupervised() {
            Some(why) if guard == Guard::Landlock => Trial::Fails(format!("landlock: {why}")),
            _ => vramscope_guard::try_out(guard, Scratch::new(None)?.root()).to("try the guard")?,
        };
        log::info!("file guard {}: {trial:?}", guard.name());
        match trial {
            Trial::Works => return Ok(guard),
            Trial::ReadOnly => last_resort = Some(guard),
            Trial::Fails(reason) => reasons.push(reason),
        }
    }
    last_resort.ok_or_else(|| Error::NoGuard(reasons.join("; ")))
}

/// A command under a guard. Keep it until the command has ended.
pub(crate) struct Guarded {
    pub command: Command,
    files: Option<FileGuard>,
    rules: Option<Rules>,
}

impl Guarded {
    pub fn not(command: Command) -> Self {
        Self { command, files: None, rules: None }
    }

    pub fn new(guard: Guard, scratch: &Scratch, program: &OsStr) -> Result<Self> {
        let mut guarded = Self::not(Command::new(program));
        if guard != Guard::None {
            let (files, helper) =
                FileGuard::new(guard, scratch.root()).to("set up the file guard in TMPDIR")?;
            (guarded.files, guarded.command) = (Some(files), helper);
            guarded.command.arg(program);
        }
        scratch.equip(&mut guarded.command)?;
        let writable = guarded.files.as_ref().and_then(|files| files.writable.clone());
        guarded.rules =
            close_network(scratch, &mut guarded.command)?.map(|rules| Rules { writable, ..rules });
        Ok(guarded)
    }

    /// The folder below which the program sees the working directory, if that is not `/`.
    pub fn mirror(&self) -> Option<&Path> {
        self.files.as_ref()?.mirror.as_deref()
    }

    /// The command under a [`keeper`].
    pub fn kept(&self, exit_file: Option<&Path>) -> Result<Command> {
        keeper::around(&self.command, exit_file, self.rules.as_ref())
    }

    /// Call it once every process of the command has ended. It adds to `run` what could not be kept.
    pub fn finish(mut self, scratch: &Scratch, run: &mut Run) -> Result<Contacts> {
        let messages = self.files.as_mut().map(FileGuard::keep).unwrap_or_default();
        run.caveats.extend(messages.into_iter().map(|message| Caveat::new(CaveatKind::Environment, message)));
        self.take_contacts(scratch)
    }

    /// What has been sent since this was last called.
    pub fn take_contacts(&self, scratch: &Scratch) -> Result<Contacts> {
        let events = match &self.rules {
            Some(rules) => vramscope_guard::take_log(&rules.folder).to("read which hosts were contacted")?,
            None if scratch.network.allows_all() => vec![Event::Sent("any host".into())],
            None => Vec::new(),
        };
        let closure = Closure { is_offline: scratch.network.offline, is_second_run: scratch.is_second_run };
        Ok(Contacts::of(events, closure, self.mirror()))
    }
}

/// The rules for a command whose network is to be closed, if the system offers that.
fn close_network(scratch: &Scratch, command: &mut Command) -> Result<Option<Rules>> {
    let mut network = Policy { has_real_card: !scratch.is_dry(), ..scratch.network.clone() };
    if scratch.is_second_run {
        network.allowed.clear();
    }
    if network.offline {
        // The Hub's client then takes what is cached at once, and gloo asks for no other interface.
        command.env(variables::OFFLINE, "1").env("HF_HUB_OFFLINE", "1").env("GLOO_SOCKET_IFNAME", "lo");
    }
    if SUPPORT.is_err() || !(scratch.is_dry() || network.offline) {
        return Ok(None);
    }
    if !network.allows_all() && env::var_os(NO_XET).is_none() {
        command.env(NO_XET, "1");
    }
    let folder = scratch.folder("network")?;
    command.env(variables::NETWORK, &folder);
    Ok(Some(Rules { folder, network, writable: None }))
}
