use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use clap::Args;
use vramscope_launch::Program;
use vramscope_render::text::plain;
use vramscope_report::{Allowance, Caveat, CaveatKind, Comparison, Report, Verdict};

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
        if self.outputs.use_stdout() {
            return Err(bad_input(
                "standard output belongs to the program. Give a file name in place of `-`",
            ));
        }
        self.outputs
            .check(&Vec::from_iter(program.command.iter().map(PathBuf::from).chain(self.card.inputs())))?;
        let (here, copy) = (env::current_dir()?.canonicalize()?, tempfile::tempdir()?);
        let root =
            PathBuf::from(OsStr::from_bytes(git(&here, ["rev-parse", "--show-toplevel"])?.trim_ascii_end()));
        let other = copy.path().join("base");
        check_out(&root, &self.base, &other)?;

        run_in(&root, &here, &program, &mut report)?;
        let (mut before, there) = (Report::new(), other.join(here.strip_prefix(&root)?));
        if !vramscope_launch::was_interrupted() {
            let outcome = fs::create_dir_all(&there)
                .map_err(Into::into)
                .and_then(|()| run_in(&other, &there, &program, &mut before));
            env::set_current_dir(&here)?;
            outcome?;
        }
        (report.program, report.interrupted) = (program.words(), vramscope_launch::was_interrupted());
        let status = match before.runs.pop().filter(|_| !report.interrupted) {
            Some(base) if base.verdict != Verdict::Unknown && report.runs[0].verdict != Verdict::Unknown => {
                let names = [self.base, "this change".into()];
                let diff = vramscope_diagnose::compare(names, std::slice::from_ref(&base), &report.runs);
                report.runs.insert(0, base);
                report.diff = Some(Comparison { budget: self.budget, ..diff });
                if report.runs[1].verdict == Verdict::Oom {
                    Status::OutOfMemory
                } else {
                    Status::of_comparison(&report)
                }
            }
            base => {
                let failure = base
                    .filter(|base| base.verdict == Verdict::Unknown)
                    .map(|base| base.error.unwrap_or_default());
                let message = failure.map(|error| {
                    format!("There is nothing to compare: at {} it gave no verdict. {error}", self.base)
                });
                report.runs[0]
                    .caveats
                    .extend(message.map(|message| Caveat::new(CaveatKind::Environment, message)));
                Status::of(&report)
            }
        };
        self.outputs.deliver(&report, true)?;
        Ok(status)
    }
}

/// Runs it in `folder`. The tree's own code comes first, since the project may be installed from the other.
fn run_in(tree: &Path, folder: &Path, program: &Program, report: &mut Report) -> Result<()> {
    env::set_current_dir(folder)?;
    let inherited =
        env::var_os("PYTHONPATH").into_iter().flat_map(|all| Vec::from_iter(env::split_paths(&all)));
    let python_path = Some(env::join_paths([tree.into(), tree.join("src")].into_iter().chain(inherited))?);
    let mut line = StatusLine::default();
    Ok(Program { python_path, ..program.clone() }.run(report, &mut |progress| line.show(progress))?)
}

/// Makes a copy of the repository at `base`, with links to all that git does not track, such as data and submodules.
fn check_out(root: &Path, base: &str, copy: &Path) -> Result<()> {
    let advice =
        || bad_input(format!("there is no commit {}. In a shallow clone, fetch it first", plain(base)));
    let commit = git(root, ["rev-parse", "--verify", "--end-of-options", &format!("{base}^{{commit}}")])
        .map_err(|_| advice())?;
    let commit = OsStr::from_bytes(commit.trim_ascii());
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
    let output = git.output().context("`gate` needs git, which cannot be started")?;
    let reason = String::from_utf8_lossy(&output.stderr);
    output.status.success().then_some(output.stdout).ok_or_else(|| {
        bad_input(format!("`gate` needs a git repository. git says: {}", plain(reason.trim())))
    })
}
