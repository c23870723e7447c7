//! The overlay guard: in a mount namespace of its own, every write lands in a layer that is thrown away.
//!
//! The whole tree is made read-only first, so a folder that takes no overlay is safe all the same.

use std::{
    collections::BTreeSet,
    env,
    ffi::{CStr, OsString},
    fs, io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{ffi::OsStringExt, fs::symlink},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, Mode, OFlags},
    mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags},
    mount::{MoveMountFlags, OpenTreeFlags},
};
use vramscope_protocol::files::{PACKAGE_LINK, SCRATCH_PREFIX};

use super::{entries, explain, foreign::Foreign, namespaces};

/// Trees that hold no one's files.
const SPECIAL: [&str; 3] = ["/proc", "/sys", "/dev"];
/// Trees that containers fill with mounts. They take one overlay or none.
const SYSTEM: [&str; 6] = ["/etc", "/usr", "/lib", "/run", "/snap", "/var"];
const MAX_OVERLAYS: usize = 256;
/// A folder with mounts in it and more entries than this stays read-only.
const MAX_REBUILT: usize = 2000;

/// What has to be found out before the namespaces are entered.
pub struct Plan {
    here: PathBuf,
    /// The folders that matter most, and that may lie in a tree which is passed over.
    important: Vec<PathBuf>,
    foreign: Foreign,
    privileged: bool,
}

impl Plan {
    pub fn new(caches: impl Iterator<Item = PathBuf>, command: &[OsString]) -> io::Result<Self> {
        let (here, privileged) = (env::current_dir()?, namespaces::is_true_root());
        let usual = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from);
        let important = [here.clone(), env::temp_dir()].into_iter().chain(env::home_dir()).chain(usual);
        let important: Vec<_> = important.chain(caches).filter_map(|path| nearest_folder(&path)).collect();

        let mut foreign = Foreign::default();
        if !privileged && !command.is_empty() {
            let projects: Vec<_> =
                [here.clone()].into_iter().chain(named_in(command.iter().cloned())).collect();
            let places: Vec<_> =
                named_in(env::vars_os().map(|(_, value)| value)).chain(important.clone()).collect();
            foreign = Foreign::find(&projects, &places, &[&SPECIAL[..], &SYSTEM].concat());
        }
        Ok(Self { here, important, foreign, privileged })
    }

    /// Lays the overlays, in a new mount namespace. `inboxes` are links in the scratch folder.
    pub fn carry_out(self, scratch: &Path, inboxes: &[PathBuf]) -> io::Result<()> {
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        let mut layers = Layers::new(scratch, self.privileged, self.foreign)?;
        let mount_points = mount_points()?;
        for folder in subfolders(Path::new("/")).filter(|folder| !is_in(folder, &SPECIAL)) {
            layers.cover(&folder, &mount_points);
        }
        for folder in &self.important {
            if !layers.covers(folder) {
                layers.budget = MAX_OVERLAYS;
                layers.cover(folder, &mount_points);
            }
        }
        let is_split = |folder: &&PathBuf| !layers.covers(folder) && has_mounts(folder, &mount_points);
        let split: BTreeSet<_> = self.important.iter().filter(is_split).collect();

        let mut overlays = layers.mounts;
        overlays.sort_by(|(one, _), (other, _)| one.cmp(other));
        let mut writable = vec![(scratch, clone_tree(scratch)?)];
        for link in inboxes {
            // Mounted here, an inbox is out of the way of a program that clears the cache.
            writable.push((link, clone_tree(link)?));
            fs::remove_file(link).and_then(|()| fs::create_dir(link))?;
        }

        set_read_only(c"/", true).map_err(|error| explain("Linux 5.12 or later is needed", error))?;
        // Threads name themselves there. If it was read-only before, it has to stay so.
        let _ = set_read_only(c"/proc", false);
        for (folder, overlay) in overlays {
            unless_gone(attach(overlay, &folder))?;
        }
        for (folder, tree) in writable {
            attach(tree, folder)?;
        }
        // A mount on `/` would not be seen.
        for (index, folder) in split.into_iter().filter(|folder| folder.parent().is_some()).enumerate() {
            rebuild(folder, &layers.writes.join(format!("top{index}")))?;
        }
        hide_real_gpus()?;
        env::set_current_dir(self.here)
    }
}

/// The folders that the words of a command or the values of variables name.
fn named_in(words: impl Iterator<Item = OsString>) -> impl Iterator<Item = PathBuf> {
    words.filter_map(|word| word.into_string().ok()).flat_map(|word| {
        let pieces = word.split([' ', '=', '"', '\'', ';', '>']).chain([word.as_str()]);
        let paths = pieces.filter(|piece| piece.contains('/'));
        paths.filter_map(|path| nearest_folder(Path::new(path))).collect::<Vec<_>>()
    })
}

/// The folder itself, or else the nearest above it that exists.
fn nearest_folder(path: &Path) -> Option<PathBuf> {
    path.ancestors().find(|folder| folder.is_dir())?.canonicalize().ok()
}

/// Lets a folder with mounts in it take new files: `top` takes its place, with all its entries mounted there.
fn rebuild(folder: &Path, top: &Path) -> io::Result<()> {
    let Ok(entries) = fs::read_dir(folder) else { return Ok(()) };
    fs::create_dir(top)?;
    let carry_over = |entry: fs::DirEntry| {
        let (kind, place) = (entry.file_type()?, top.join(entry.file_name()));
        if kind.is_symlink() {
            return symlink(fs::read_link(entry.path())?, place);
        }
        let tree = clone_tree(&entry.path())?;
        if kind.is_dir() { fs::create_dir(&place) } else { fs::write(&place, "") }?;
        attach(tree, &place)
    };
    let entries: Vec<_> = entries.take(MAX_REBUILT + 1).collect::<io::Result<_>>()?;
    if entries.len() > MAX_REBUILT {
        return Ok(());
    }
    entries.into_iter().try_for_each(|entry| unless_gone(carry_over(entry)))?;
    attach(clone_tree(top)?, folder)
}

fn clone_tree(path: &Path) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    Ok(mount::open_tree(CWD, path, flags)?)
}

fn attach(tree: OwnedFd, path: &Path) -> io::Result<()> {
    Ok(mount::move_mount(tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Other programs remove their temporary files at any time, and what is gone needs no guard.
fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Whether it is the scratch folder of some run.
fn is_scratch(folder: &Path) -> bool {
    let is_named = folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(SCRATCH_PREFIX));
    is_named && folder.join(PACKAGE_LINK).is_symlink()
}

fn is_in(folder: &Path, trees: &[&str]) -> bool {
    trees.iter().any(|tree| folder.starts_with(tree))
}

fn has_mounts(folder: &Path, mount_points: &[PathBuf]) -> bool {
    mount_points.iter().any(|point| point != folder && point.starts_with(folder))
}

/// Overlays that are made and not yet mounted.
struct Layers {
    /// The folder for the writes.
    writes: PathBuf,
    privileged: bool,
    foreign: Foreign,
    made: usize,
    /// How many more may be made.
    budget: usize,
    mounts: Vec<(PathBuf, OwnedFd)>,
}

impl Layers {
    fn new(scratch: &Path, privileged: bool, foreign: Foreign) -> io::Result<Self> {
        let mut layers = Self {
            writes: scratch.join("layers"),
            privileged,
            foreign,
            made: 0,
            budget: MAX_OVERLAYS,
            mounts: Vec::new(),
        };
        let sample = scratch.join("records");
        fs::create_dir(&layers.writes)?;
        if layers.overlay(&sample).is_err() {
            // An overlay cannot write to another overlay, which is what a container's disk is.
            mount::mount("tmpfs", &layers.writes, "tmpfs", MountFlags::empty(), None)?;
            layers.overlay(&sample).map_err(|error| explain("cannot mount one", error))?;
        }
        Ok(layers)
    }

    fn covers(&self, folder: &Path) -> bool {
        self.mounts.iter().any(|(covered, _)| folder.starts_with(covered))
    }

    /// Overlays a folder. One with mounts in it would lose them, so its subfolders are covered instead.
    fn cover(&mut self, folder: &Path, mount_points: &[PathBuf]) {
        if self.budget == 0 || self.mounts.iter().any(|(done, _)| done == folder) {
            return;
        }
        if !has_mounts(folder, mount_points) {
            self.budget -= 1;
            let overlay = self.overlay(folder);
            self.mounts.extend(overlay.map(|overlay| (folder.to_owned(), overlay)));
        } else if !is_in(folder, &SYSTEM) && !is_in(folder, &SPECIAL) {
            // The scratch folders of this run and of others hold upper layers, which cannot be lower ones too.
            subfolders(folder)
                .filter(|inner| !is_scratch(inner))
                .for_each(|inner| self.cover(&inner, mount_points));
        }
    }

    fn overlay(&mut self, lower: &Path) -> io::Result<OwnedFd> {
        self.made += 1;
        let [upper, work] = ["upper", "work"].map(|name| self.writes.join(format!("{name}{}", self.made)));
        fs::create_dir(&upper).and(fs::create_dir(&work))?;
        self.foreign.copy_up(lower, &upper);
        // The top of an overlay shows the permissions of its upper layer.
        fs::set_permissions(&upper, fs::metadata(lower)?.permissions())?;

        let context = mount::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
        // Naming the layers by descriptor spares escaping their paths.
        let open = |path: &Path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let layers = [("lowerdir", open(lower)?), ("upperdir", open(&upper)?), ("workdir", open(&work)?)];
        for (option, folder) in &layers {
            mount::fsconfig_set_string(
                context.as_fd(),
                *option,
                format!("/proc/self/fd/{}", folder.as_raw_fd()),
            )?;
        }
        if self.privileged {
            // It lets an existing folder be renamed, where the kernel has it.
            let _ = mount::fsconfig_set_string(context.as_fd(), "redirect_dir", "on");
        } else {
            mount::fsconfig_set_flag(context.as_fd(), "userxattr")?;
        }
        // Without this, unmounting would sync the whole disk.
        let _ = mount::fsconfig_set_flag(context.as_fd(), "volatile");
        mount::fsconfig_create(context.as_fd())?;
        Ok(mount::fsmount(context.as_fd(), FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
    }
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(folder)
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

fn mount_points() -> io::Result<Vec<PathBuf>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let fields =
        table.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
    Ok(fields.map(unescape).collect())
}

/// The mount table writes a space, a tab, a newline and a backslash as `\` and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// Makes a whole tree read-only, or one mount writable again.
fn set_read_only(path: &CStr, read_only: bool) -> io::Result<()> {
    let bit = u64::from(MountAttrFlags::MOUNT_ATTR_RDONLY.bits());
    // `struct mount_attr`: the bits to set, the bits to clear, and two fields that are not used.
    let (attributes, flags) =
        if read_only { ([bit, 0, 0, 0], libc::AT_RECURSIVE) } else { ([0, bit, 0, 0], 0) };
    // SAFETY: `path` is a C string, and `attributes` has the layout and the size that are declared.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            &attributes,
            size_of_val(&attributes),
        )
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Even a process that sheds its environment then cannot reach a real card.
fn hide_real_gpus() -> io::Result<()> {
    for entry in fs::read_dir("/dev")? {
        let (entry, is_gpu) = (entry?, |name: &str| name.starts_with("nvidia") || name == "dxg");
        if entry.file_name().to_str().is_some_and(is_gpu) && !entry.path().is_dir() {
            mount::mount_bind("/dev/null", entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_with_a_space_is_read_whole() {
        assert_eq!(unescape(br"/mnt/my\040data\134x"), Path::new(r"/mnt/my data\x"));
    }
}
