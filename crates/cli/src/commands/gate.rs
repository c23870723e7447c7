use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
    process::Command,
    slice,
};

use anyhow::{Context, Result};
use clap::Args;
use vramscope_launch::Program;
use vramscope_render::text::plain;
use vramscope_report::{Allowance, Caveat, CaveatKind, Comparison, Report, Run, Verdict};

use crate::{
    flags::{CardFlags, GuardFlags, ProgramFlags},
    outputs::Outputs,
    progress::StatusLine,
    status::{Status, bad_input},
};

/// Did this change make my program take more memory? Runs it at another commit and here, on a virtual GPU
#[derive(Args)]
#[command(
    after_help = "Example: vramscope gate origin/main --budget 5% --gpu a100-80gb --steps 3 -- python train.py"
)]
pub struct Arguments {
    /// The branch or commit to compare the working tree with
    base: String,

    /// The program and its arguments
    #[arg(required = true, last = true)]
    command: Vec<OsString>,

    /// Exit with status 3 if the allocated peak grew by more than this, such as 10% or 500MiB
    #[arg(long, value_name = "GROWTH")]
    budget: Option<Allowance>,

    #[command(flatten)]
    program: ProgramFlags,
    #[command(flatten)]
    card: CardFlags,
    #[command(flatten)]
    guard: GuardFlags,
    #[command(flatten)]
    outputs: Outputs,
}

impl Arguments {
    pub fn run(self) -> Result<Status> {
        let mut report = Report::new();
        self.card.resolve_some(&mut Vec::new())?;
        let program = self.program.resolve(self.command, &self.card, &self.guard, &mut report.assumed)?;
        self.outputs.check_beside_program(&self.card.inputs_with(&program.command))?;
        let (here, copy) = (env::current_dir()?.canonicalize()?, tempfile::tempdir()?);
        let root = git(&here, ["rev-parse", "--show-toplevel"])
            .map_err(|error| bad_input(format!("`gate` needs a git repository. {error}")))?;
        let root = PathBuf::from(OsStr::from_bytes(root.trim_ascii_end()));
        let other = copy.path().join("base");
        check_out(&root, &self.base, &other)?;

        let there = other.join(here.strip_prefix(&root)?);
        let words = program.words();
        let mut files = words.iter().flat_map(|word| word.split_whitespace());
        let new_file = files.find(|word| here.join(word).is_file() && !there.join(word).exists());

        let mut line = StatusLine::default();
        program.run(&mut report, &mut |progress| line.show(progress))?;
        let mut before = Report::new();
        let has_run = report.runs[0].verdict != Verdict::Unknown;
        // A program that the base lacks cannot even be started there.
        if has_run && new_file != words.first().map(String::as_str) {
            fs::create_dir_all(&there).and_then(|()| env::set_current_dir(&there))?;
            let at_base = Program { other_commit: Some([root, other]), ..program };
            let outcome = at_base.run(&mut before, &mut |progress| line.show(progress));
            env::set_current_dir(&here)?;
            outcome?;
        }
        drop(line);
        report.interrupted = vramscope_launch::was_interrupted();

        let (status, name) = (Status::of(&report), self.base);
        let (status, remark) = match (before.runs.pop(), new_file) {
            (None | Some(Run { verdict: Verdict::Unknown, .. }), Some(file)) if has_run => {
                (status, Some(format!("There is nothing to compare: {name} has no {file}.")))
            }
            (None, _) => (Status::Failed, None),
            (Some(base), _) if base.verdict == Verdict::Unknown => {
                let error = base.error.unwrap_or("it did not use the GPU".into());
                (
                    Status::Failed,
                    Some(format!("There is nothing to compare: at {name} it gave no verdict: {error}")),
                )
            }
            (Some(base), _) => {
                let diff = vramscope_diagnose::compare(
                    [name, "this change".into()],
                    slice::from_ref(&base),
                    &report.runs,
                );
                report.runs.insert(0, base);
                report.diff = Some(Comparison { budget: self.budget, ..diff });
                (if matches!(status, Status::Done) { Status::of_comparison(&report) } else { status }, None)
            }
        };
        report.runs[0]
            .caveats
            .extend(remark.map(|message| Caveat::decisive(CaveatKind::Environment, message)));
        self.outputs.deliver(&report, true)?;
        Ok(status)
    }
}

/// Makes a copy of the repository at `base`, with links to all that git does not track, such as data and submodules.
fn check_out(root: &Path, base: &str, copy: &Path) -> Result<()> {
    let advice =
        || bad_input(format!("there is no commit {}. In a shallow clone, fetch it first", plain(base)));
    let commit = git(root, ["rev-parse", "--verify", "--end-of-options", &format!("{base}^{{commit}}")])
        .map_err(|_| advice())?;
    let commit = OsStr::from_bytes(commit.trim_ascii());
    let changes = output_of(
        Command::new("git")
            .current_dir(root)
            .args(["diff", "--raw", "--ignore-submodules=dirty"])
            .arg(commit),
    )?;
    if changes.split(|byte| *byte == b'\n').any(|line| line.starts_with(b":160000")) {
        return Err(bad_input(
            "a submodule has changed, and `gate` cannot check the old one out. Save a report of each side with `run --json`, and use `diff --budget`",
        ));
    }
    fs::create_dir(copy)?;
    // With an index of its own, this changes nothing in the repository.
    let in_copy = |arguments: &[&OsStr]| {
        let mut command = Command::new("git");
        command.env("GIT_INDEX_FILE", copy.with_extension("index")).arg("--work-tree").arg(copy);
        output_of(command.current_dir(root).args(arguments))
    };
    in_copy(&["read-tree".as_ref(), commit])?;
    in_copy(&["checkout-index", "--all"].map(OsStr::new))?;

    let untracked = git(root, ["ls-files", "-z", "--others", "--directory"])?;
    let staged = git(root, ["ls-files", "-z", "--stage"])?;
    let submodules = staged.split(|byte| *byte == 0).filter(|entry| entry.starts_with(b"160000"));
    let submodules = submodules.filter_map(|entry| entry.splitn(2, |byte| *byte == b'\t').nth(1));
    for name in untracked.split(|byte| *byte == 0).chain(submodules).filter(|name| !name.is_empty()) {
        let name = PathBuf::from_iter(Path::new(OsStr::from_bytes(name)));
        let link = copy.join(&name);
        // A submodule is checked out as an empty folder.
        let _ = fs::remove_dir(&link);
        if !name.ends_with("__pycache__") && fs::symlink_metadata(&link).is_err() {
            fs::create_dir_all(link.parent().unwrap_or(copy))
                .and_then(|()| symlink(root.join(name), link))?;
        }
    }
    Ok(())
}

fn git<const N: usize>(folder: &Path, arguments: [&str; N]) -> Result<Vec<u8>> {
    output_of(Command::new("git").current_dir(folder).args(arguments))
}

fn output_of(git: &mut Command) -> Result<Vec<u8>> {
    let output = git.output().context("git cannot be started")?;
    let reason = String::from_utf8_lossy(&output.stderr);
    output
        .status
        .success()
        .then_some(output.stdout)
        .ok_or_else(|| bad_input(format!("git says: {}", plain(reason.trim()))))
}
