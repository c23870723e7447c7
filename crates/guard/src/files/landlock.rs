//! The Landlock guard: writing fails everywhere but in the scratch folder and the inboxes for downloads.
//!
//! `/dev/shm` is left to the keeper, which knows what the run itself has made there.

use std::{
    io,
    path::{Path, PathBuf},
};

use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    RulesetError, Scope, path_beneath_rules,
};

/// What programs write to as a matter of course. A real GPU's device files are not among them.
const SYSTEM: [&str; 10] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
    "/dev/pts",
    "/dev/shm",
    "/proc",
];

pub fn enter(scratch: &Path, inboxes: &[PathBuf]) -> io::Result<()> {
    let writable = SYSTEM.iter().map(Path::new).chain([scratch]).chain(inboxes.iter().map(PathBuf::as_path));
    restrict(writable).map_err(|error| io::Error::other(format!("not offered by this kernel: {error}")))
}

/// Keeps the program from ending processes outside the run, as a script's `pkill python` would. Kernels before
/// 6.12 cannot. [`enter`] does this too.
pub fn confine_signals() -> io::Result<()> {
    let ruleset = Ruleset::default().scope(Scope::Signal).and_then(Ruleset::create);
    ruleset.and_then(RulesetCreated::restrict_self).map(drop).map_err(io::Error::other)
}

fn restrict<'a>(writable: impl Iterator<Item = &'a Path>) -> Result<(), RulesetError> {
    // The third version adds `truncate`, where the kernel has it.
    let writing = AccessFs::from_write(ABI::V3);
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_write(ABI::V1))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(writing)?
        // In a layer of its own, this would keep files from moving between folders.
        .scope(Scope::Signal)?
        .create()?
        .add_rules(path_beneath_rules(writable, writing))?
        .restrict_self()
        .map(drop)
}
