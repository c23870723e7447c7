//! Keeps a dry run from changing the user's files.
//!
//! A guard is entered by a helper: this same program, started with [`HELPER_ARGUMENT`], which confines
//! itself and then becomes the user's command.

mod caches;
mod landlock;
mod mirror;
mod overlay;

use std::{
    env,
    ffi::{OsStr, OsString},
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};

use vramscope_report::{Guard, Run};

use self::caches::DownloadCaches;
use crate::{
    error::{Context, Error, Result},
    stage::Stage,
};

pub const HELPER_ARGUMENT: &str = "--enter-guard";

/// The guard that is asked for if it works, or else the best that does.
pub(crate) fn choose(wanted: Option<Guard>) -> Result<Guard> {
    let candidates = wanted.map_or(vec![Guard::Overlay, Guard::Landlock], |guard| vec![guard]);
    let mut reasons = Vec::new();
    for guard in candidates {
        match try_out(guard)? {
            Ok(()) => return Ok(guard),
            Err(reason) => reasons.push(reason),
        }
    }
    Err(Error::NoGuard(reasons.join("; ")))
}

/// Enters a guard and runs nothing. The inner error says why it does not work.
fn try_out(guard: Guard) -> Result<std::result::Result<(), String>> {
    if guard == Guard::None {
        return Ok(Ok(()));
    }
    let stage = Stage::new(None)?;
    let output = helper(guard, &stage)?.stdin(Stdio::null()).output().to("try the file guard")?;
    let reason =
        || String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("vramscope: ").to_owned();
    Ok(if output.status.success() { Ok(()) } else { Err(reason()) })
}

fn helper(guard: Guard, stage: &Stage) -> Result<Command> {
    let mut command = Command::new(env::current_exe().to("find where vramscope is installed")?);
    command.args([HELPER_ARGUMENT, guard.name()]).arg(stage.root());
    Ok(command)
}

/// A command under a guard. Keep it until the command has ended.
pub(crate) struct Guarded {
    pub command: Command,
    /// Where the program sees the working directory, if not in its true place.
    pub mirror: Option<PathBuf>,
    _caches: Option<DownloadCaches>,
}

impl Guarded {
    pub fn not(command: Command) -> Self {
        Self { command, mirror: None, _caches: None }
    }

    pub fn new(guard: Guard, stage: &Stage, program: &OsStr) -> Result<Self> {
        let mut command = if guard == Guard::None { Command::new(program) } else { helper(guard, stage)? };
        stage.equip(&mut command)?;
        if guard == Guard::None {
            return Ok(Self::not(command));
        }
        command.arg(program);
        let mut mirror = None;
        if guard == Guard::Landlock {
            let (root, here) =
                (stage.folder("mirror")?, env::current_dir().to("find the working directory")?);
            let mirrored = mirror::build(&here, &root, stage.root()).to("mirror the working directory")?;
            command.current_dir(&mirrored).env("PWD", mirrored).env("TMPDIR", stage.folder("tmp")?);
            command.env("HF_MODULES_CACHE", stage.folder("modules")?);
            mirror = Some(root);
        }
        let caches = DownloadCaches::prepare();
        command.env(caches::VARIABLE, caches.to_env());
        Ok(Self { command, mirror, _caches: Some(caches) })
    }

    /// Call it once every process of the command has ended. It adds what the guard saw to `run`.
    pub fn finish(self, _stage: &Stage, _run: &mut Run) -> Result<()> {
        Ok(())
    }
}

/// The helper's `main`. Its arguments are the guard, the stage, and the command if there is one.
pub fn enter(mut arguments: impl Iterator<Item = OsString>) -> ExitCode {
    let (guard, stage) = (arguments.next().unwrap_or_default(), arguments.next().unwrap_or_default());
    let (stage, caches) = (Path::new(&stage), caches::from_env());
    let confined = match guard.to_str() {
        Some("overlay") => overlay::enter(stage, &caches),
        Some("landlock") => landlock::enter(stage, &caches),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    };
    match (confined, arguments.next()) {
        (Err(error), _) => eprintln!("vramscope: {}: {error}", guard.display()),
        (Ok(()), None) => return ExitCode::SUCCESS,
        (Ok(()), Some(program)) => {
            let error = Command::new(&program).args(arguments).exec();
            eprintln!("vramscope: cannot start {}: {error}", program.display());
        }
    }
    ExitCode::from(126)
}
