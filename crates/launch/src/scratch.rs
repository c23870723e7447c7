//! A scratch folder for one launch, and the environment that loads vramscope into a process.

use std::{
    cell::Cell,
    env,
    ffi::OsString,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use vramscope_gpus::VirtualGpu;
use vramscope_guard::Policy;
use vramscope_judge::Findings;
use vramscope_protocol::{
    files::{COMPILED_FOLDER, PACKAGE_LINK, SCRATCH_PREFIX},
    variables,
};
use vramscope_record::Record;

use crate::{
    compile_cache::CompileCache,
    error::{Context, Error, Result},
    stderr::StderrFile,
};

const DRIVER: &str = "libcuda.so.1";
const PROBE: &str = "libprobe.so";
/// Settings that speed a dry run up, unless the user has their own.
const QUICKER: [(&str, &str); 2] = [
    // Each of Inductor's workers would import torch, which takes longer than the little that is compiled.
    ("TORCHINDUCTOR_COMPILE_THREADS", "1"),
    // Values are computed in short bursts, between which OpenMP's threads would spin on cores that others need.
    ("OMP_WAIT_POLICY", "PASSIVE"),
];
/// A disk with fewer free bytes, or room for fewer files, cannot hold a scratch folder.
const LEAST_ROOM: u64 = 1 << 20;
const LEAST_FILES: u64 = 200;

pub struct Scratch {
    root: PathBuf,
    gpu: Option<VirtualGpu>,
    variables: Vec<(&'static str, OsString)>,
    /// What all that is launched from here may send.
    pub network: Policy,
    /// Whether the user did not ask for the run, which may then send nothing.
    pub(crate) is_second_run: bool,
    was_full: Cell<bool>,
}

impl Scratch {
    /// With no `gpu`, processes use the real device.
    pub fn new(gpu: Option<VirtualGpu>) -> Result<Self> {
        // A space or a colon would split `LD_PRELOAD`, and the loader would only warn.
        let plain =
            |path: &PathBuf| !path.as_os_str().as_encoded_bytes().iter().any(|byte| b" :$".contains(byte));
        let parent = env::temp_dir().canonicalize().ok().filter(plain).unwrap_or_else(|| "/tmp".into());
        if is_full(&parent) {
            return Err(Error::FullScratch(parent));
        }
        let root = tempfile::Builder::new().prefix(SCRATCH_PREFIX).tempdir_in(parent);
        let root = root.to("make a scratch folder in TMPDIR")?.keep();
        log::debug!("scratch folder: {root:?}");
        let scratch = Self {
            root,
            gpu,
            variables: Vec::new(),
            network: Policy::default(),
            is_second_run: gpu.is_some_and(|gpu| gpu.is_unlimited),
            was_full: Cell::new(false),
        };

        let (native, package) = installed()?;
        let libraries = scratch.folder("lib")?;
        let link = |target: PathBuf, link: PathBuf| match target.exists() {
            true => symlink(target, link).to("link the libraries into the scratch folder"),
            false => Err(Error::NotInstalled(target)),
        };
        link(package, scratch.root.join(PACKAGE_LINK))?;
        link(native.join("libvramscope_probe.so"), libraries.join(PROBE))?;
        for name in gpu.iter().flat_map(|_| [DRIVER, "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so"]) {
            link(native.join("libvramscope_vgpu.so"), libraries.join(name))?;
        }
        scratch.folder("records")?;
        Ok(scratch)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn gpu(&self) -> Option<VirtualGpu> {
        self.gpu
    }

    /// Whether processes get the virtual GPU.
    pub(crate) fn is_dry(&self) -> bool {
        self.gpu.is_some()
    }

    /// Whether its disk is full, or was at an earlier call. A program may delete what it could not finish.
    pub(crate) fn has_been_full(&self) -> bool {
        self.was_full.set(self.was_full.get() || is_full(&self.root));
        self.was_full.get()
    }

    /// The error for a disk that is full.
    pub(crate) fn full(&self) -> Error {
        Error::FullScratch(self.root.parent().unwrap_or(&self.root).into())
    }

    /// Gives an environment variable to all that is launched from here.
    pub fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.variables.push((name, value.into()));
    }

    /// Gives PyTorch's allocator these settings. With none, it keeps those of the environment.
    pub fn set_allocator(&mut self, settings: Option<&str>) {
        settings.into_iter().flat_map(allocator_variables).for_each(|(name, value)| self.set(name, value));
    }

    /// Has the virtual clock keep every kernel, if `is_wanted`.
    pub fn keep_timeline(&mut self, is_wanted: bool) {
        if is_wanted {
            self.set(variables::CLOCK, "timeline");
        }
    }

    pub(crate) fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        self.variables.iter().cloned()
    }

    /// Makes a folder in the scratch folder.
    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.root.join(name);
        fs::create_dir_all(&path).to("make a scratch folder in TMPDIR")?;
        Ok(path)
    }

    /// The same, without what an earlier use left in it.
    pub fn empty_folder(&self, name: &str) -> Result<PathBuf> {
        fs::remove_dir_all(self.folder(name)?).to("clear a scratch folder in TMPDIR")?;
        self.folder(name)
    }

    /// Where processes record, unless they are told otherwise.
    pub fn records_folder(&self) -> PathBuf {
        self.root.join("records")
    }

    /// Gathers the records in one of its folders. `mirror` is the folder under which the program saw the user's
    /// files, if it was not `/`.
    pub fn findings(
        &self,
        folder: &Path,
        gpu: Option<VirtualGpu>,
        mirror: Option<&Path>,
    ) -> Result<Findings> {
        let was_full = self.has_been_full();
        let records = read_records(folder).map_err(|error| if was_full { self.full() } else { error })?;
        let mut findings = Findings::of(&records, gpu, mirror).map_err(|problem| Error::Setup(problem.0))?;
        findings.full_scratch = (was_full || gpu.is_some()).then(|| (self.full().to_string(), was_full));
        if findings.has_bug() && self.stderr().exists() {
            findings.own_traceback = Some(self.stderr().keep());
        }
        Ok(findings)
    }

    /// Where a hidden process prints.
    pub(crate) fn stderr(&self) -> StderrFile {
        StderrFile::in_scratch(&self.root)
    }

    pub(crate) fn script(&self, name: &str) -> PathBuf {
        self.root.join(PACKAGE_LINK).join(format!("_site/vramscope_{name}.py"))
    }

    /// Loads the probe and the agent, and the virtual GPU if there is one, into all that a command starts.
    pub(crate) fn equip(&self, command: &mut Command) -> Result<()> {
        let libraries = self.root.join("lib");
        let preloaded = self.gpu.iter().map(|_| DRIVER).chain([PROBE]).map(|name| libraries.join(name));
        command
            .envs(self.variables())
            .env("LD_PRELOAD", in_front_of("LD_PRELOAD", preloaded))
            .env(variables::AGENT, self.root.join(PACKAGE_LINK).join("_site"))
            .env(variables::RECORD, self.records_folder());
        let Some(gpu) = self.gpu else {
            command.env(variables::REAL_CARDS, "true");
            return Ok(());
        };

        command
            .env_remove(variables::REAL_CARDS)
            .envs(gpu.to_env())
            .env(variables::SCRATCH, &self.root)
            .env("LD_LIBRARY_PATH", in_front_of("LD_LIBRARY_PATH", [libraries.clone()]))
            .env("TRITON_LIBCUDA_PATH", libraries);
        vramscope_guard::quiet_libraries(command, &self.root).to("make a scratch folder in TMPDIR")?;
        if let Some(cache) = CompileCache::of_user() {
            command.env(variables::COMPILE_CACHE, cache.folder());
        }
        command.envs(QUICKER.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
        // A list that was meant for this machine's real cards would hide the virtual ones.
        let names_all = |list: String| gpu.visible(&list).len() == gpu.count as usize;
        if !env::var("CUDA_VISIBLE_DEVICES").is_ok_and(names_all) {
            command.env_remove("CUDA_VISIBLE_DEVICES");
        }
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(cache) = CompileCache::of_user() {
            cache.take_in(&self.root.join(COMPILED_FOLDER));
        }
        if fs::remove_dir_all(&self.root).is_err() {
            unlock(&self.root);
            let _ = fs::remove_dir_all(&self.root);
        }
    }
}

/// The variables that give PyTorch's allocator these settings.
pub fn allocator_variables(settings: &str) -> [(&'static str, String); 2] {
    variables::ALLOCATOR.map(|name| (name, settings.into()))
}

pub(crate) fn read_records(folder: &Path) -> Result<Vec<Record>> {
    vramscope_record::read_all(folder).to("read what the program recorded")
}

fn is_full(folder: &Path) -> bool {
    rustix::fs::statvfs(folder).is_ok_and(|disk| {
        let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
        // A file system with no limit gives totals of 0.
        (disk.f_blocks > 0 && blocks * disk.f_frsize < LEAST_ROOM)
            || (disk.f_files > 0 && disk.f_favail < LEAST_FILES)
    })
}

/// Opens up folders that their owner may not enter, as an overlay leaves them.
fn unlock(folder: &Path) {
    let _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            unlock(&entry.path());
        }
    }
}

/// The folder of the libraries, which lie beside this program, and that of the Python package.
fn installed() -> Result<(PathBuf, PathBuf)> {
    let program = env::current_exe().to("find where vramscope is installed")?;
    let native = program.parent().unwrap_or(&program).to_owned();
    let in_wheel = native.parent().unwrap_or(&native).to_owned();
    let in_checkout = native.ancestors().map(|folder| folder.join("python/vramscope"));
    let package =
        [in_wheel.clone()].into_iter().chain(in_checkout).find(|folder| folder.join("_agent").is_dir());
    Ok((native, package.ok_or(Error::NotInstalled(in_wheel.join("_agent")))?))
}

/// The value of a list of paths in the environment, with more in front.
fn in_front_of(variable: &str, paths: impl IntoIterator<Item = PathBuf>) -> OsString {
    let before = env::var_os(variable).filter(|value| !value.is_empty());
    paths.into_iter().map(OsString::from).chain(before).collect::<Vec<_>>().join(":".as_ref())
}
