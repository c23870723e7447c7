//! The helper: this same program, started with [`HELPER_ARGUMENT`], which confines itself and then becomes
//! the user's command.

use std::{
    env,
    ffi::OsString,
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode, Stdio},
};

use vramscope_protocol::variables;
use vramscope_report::Guard;

use super::{downloads, explain, foreign::is_writable, kept, landlock, namespaces, overlay};

pub const HELPER_ARGUMENT: &str = "--enter-guard";
/// The status of a trial after which the working directory takes no new files.
const READ_ONLY: u8 = 3;

#[derive(Debug)]
pub enum Trial {
    Works,
    /// It is safe, but the working directory is read-only.
    ReadOnly,
    Fails(String),
}

/// The helper's command, to which the user's is added.
pub fn command(guard: Guard, scratch: &Path) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args([HELPER_ARGUMENT, guard.name()]).arg(scratch);
    // A run that started this one may have left its own.
    command.env_remove(variables::INBOXES);
    Ok(command)
}

/// Enters a guard and runs nothing.
pub fn try_out(guard: Guard, scratch: &Path) -> io::Result<Trial> {
    let output = command(guard, scratch)?.stdin(Stdio::null()).output()?;
    let reason = String::from_utf8_lossy(&output.stderr);
    Ok(match output.status.code() {
        Some(0) => Trial::Works,
        Some(code) if code == i32::from(READ_ONLY) => Trial::ReadOnly,
        _ => Trial::Fails(reason.trim().trim_start_matches("vramscope: ").to_owned()),
    })
}

fn confine(guard: Guard, scratch: &Path, command: &[OsString]) -> io::Result<()> {
    let (caches, inboxes): (Vec<_>, Vec<_>) = downloads::from_env().into_iter().unzip();
    if guard == Guard::Overlay {
        let plan = overlay::Plan::new(caches.into_iter(), command)?;
        namespaces::enter().map_err(|error| explain("no user namespaces", error))?;
        plan.carry_out(scratch, &inboxes)?;
        landlock::confine_signals()
    } else {
        landlock::enter(scratch, &inboxes)
    }
}

/// The helper's `main`. Its arguments are the guard, the scratch folder, and the command if there is one.
pub fn enter(arguments: impl Iterator<Item = OsString>) -> ExitCode {
    let arguments: Vec<_> = arguments.collect();
    let known =
        |name: &OsString| [Guard::Overlay, Guard::Landlock].into_iter().find(|guard| name == guard.name());
    let (Some(guard), [_, scratch, command @ ..]) = (arguments.first().and_then(known), &arguments[..])
    else {
        eprintln!("vramscope: {HELPER_ARGUMENT} is for its own use");
        return ExitCode::from(2);
    };
    let took_files = is_writable(Path::new("."));
    let scratch = Path::new(scratch);
    let confined = confine(guard, scratch, command).and_then(|()| kept::leave_copier(guard, scratch));
    match (confined, command) {
        (Err(error), _) => eprintln!("vramscope: {}: {error}", guard.name()),
        (Ok(()), []) if took_files && !is_writable(Path::new(".")) => return ExitCode::from(READ_ONLY),
        (Ok(()), []) => return ExitCode::SUCCESS,
        (Ok(()), [program, arguments @ ..]) => {
            let error = Command::new(program).args(arguments).exec();
            eprintln!("vramscope: cannot start {}: {error}", program.display());
        }
    }
    ExitCode::from(126)
}
