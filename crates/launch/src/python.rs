//! Finds programs, and the interpreter to use when the user names none.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::fs::Access;
use vramscope_protocol::variables;

use crate::error::{Error, Result};

/// The interpreter that vramscope is installed in, if that has `package`. Otherwise vramscope was installed
/// apart, as by pipx, and the one on `PATH` is the user's.
pub fn default_python(package: &str) -> PathBuf {
    let own = env::var_os(variables::OWN_PYTHON).map(PathBuf::from);
    let on_path = ["python", "python3"].into_iter().find_map(|name| locate(name.as_ref()).ok());
    match (own, on_path) {
        (Some(own), Some(other)) if own != other && !has(&own, package) && has(&other, package) => other,
        (own, other) => own.or(other).unwrap_or_else(|| "python3".into()),
    }
}

fn has(python: &Path, package: &str) -> bool {
    let script = format!("import importlib.util as u; raise SystemExit(not u.find_spec('{package}'))");
    let status =
        Command::new(python).args(["-c", &script]).stdin(Stdio::null()).stderr(Stdio::null()).status();
    status.is_ok_and(|status| status.success())
}

/// Finds a program as a shell would, so that a mistake is reported before anything is set up.
pub fn locate(program: &OsStr) -> Result<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    let (path, name) = (PathBuf::from(program), program.display());
    let found = if program.as_encoded_bytes().contains(&b'/') {
        Some(path.clone()).filter(runs)
    } else {
        env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .map(|folder| folder.join(program))
            .find(runs)
    };
    found.ok_or_else(|| {
        Error::Input(if path.is_file() && path.extension().is_some_and(|extension| extension == "py") {
            format!("{name} is not a program. Name its interpreter: `python {name}`")
        } else if path.exists() {
            format!("{name} is not executable. Check the path and its permissions")
        } else {
            format!("there is no program {name}. Check the spelling and PATH")
        })
    })
}
