//! The overlay guard: in a mount namespace of its own, every write lands in a layer that is thrown away.
//!
//! The whole tree is made read-only first, so a folder that takes no overlay is safe all the same.

use std::{
    env,
    ffi::{CStr, OsString},
    fs, io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, Mode, OFlags},
    mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags},
    mount::{MoveMountFlags, OpenTreeFlags},
    process::{getgid, getuid},
    thread::{UnshareFlags, unshare_unsafe},
};

/// Trees that hold no one's files.
const SPECIAL: [&str; 3] = ["/proc", "/sys", "/dev"];
/// Trees that containers fill with mounts. They take one overlay or none.
const SYSTEM: [&str; 6] = ["/etc", "/usr", "/lib", "/run", "/snap", "/var"];
const MAX_OVERLAYS: usize = 256;

pub fn enter(stage: &Path, caches: &[PathBuf]) -> io::Result<()> {
    let here = env::current_dir()?;
    let privileged = unshare().map_err(|error| explain("no user namespaces", error))?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;

    let mut layers = Layers::new(stage, privileged)?;
    let mount_points = mount_points()?;
    for folder in
        subfolders(Path::new("/")).filter(|folder| !SPECIAL.iter().any(|tree| folder.starts_with(tree)))
    {
        layers.cover(&folder, &mount_points);
    }
    // These matter most, and may lie in a tree that was passed over.
    let usual = ["/dev/shm", "/var/tmp"].map(PathBuf::from);
    for folder in [here.clone(), env::temp_dir()].into_iter().chain(env::home_dir()).chain(usual) {
        if let Ok(folder) = folder.canonicalize()
            && !layers.mounts.iter().any(|(covered, _)| folder.starts_with(covered))
        {
            layers.budget = MAX_OVERLAYS;
            layers.cover(&folder, &mount_points);
        }
    }
    let mut mounts = layers.mounts;
    mounts.sort_by(|(one, _), (other, _)| one.cmp(other));
    for folder in caches.iter().map(PathBuf::as_path).chain([stage]) {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
        mounts.push((folder.to_owned(), mount::open_tree(CWD, folder, flags)?));
    }

    set_read_only(c"/", true).map_err(|error| explain("Linux 5.12 or later is needed", error))?;
    // Threads name themselves there. If it was read-only before, it has to stay so.
    let _ = set_read_only(c"/proc", false);
    for (folder, mount) in mounts {
        mount::move_mount(mount, "", CWD, folder, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    hide_real_gpus()?;
    env::set_current_dir(here)
}

fn explain(what: &str, error: io::Error) -> io::Error {
    io::Error::other(format!("{what}: {error}"))
}

/// Enters a new mount namespace. Returns whether that needed no user namespace.
fn unshare() -> io::Result<bool> {
    let (user, group) = (getuid().as_raw(), getgid().as_raw());
    // SAFETY: neither flag unshares the file descriptors, which is what could be unsound.
    let unshare = |flags| unsafe { unshare_unsafe(flags) };
    if unshare(UnshareFlags::NEWNS).is_ok() {
        return Ok(true);
    }
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    Ok(false)
}

/// Overlays that are made and not yet mounted.
struct Layers {
    /// The folder for the writes.
    scratch: PathBuf,
    privileged: bool,
    made: usize,
    /// How many more may be made.
    budget: usize,
    mounts: Vec<(PathBuf, OwnedFd)>,
}

impl Layers {
    fn new(stage: &Path, privileged: bool) -> io::Result<Self> {
        let mut layers = Self {
            scratch: stage.join("layers"),
            privileged,
            made: 0,
            budget: MAX_OVERLAYS,
            mounts: Vec::new(),
        };
        let sample = stage.join("records");
        fs::create_dir(&layers.scratch)?;
        if layers.overlay(&sample).is_err() {
            // An overlay cannot write to another overlay, which is what a container's disk is.
            mount::mount("tmpfs", &layers.scratch, "tmpfs", MountFlags::empty(), None)?;
            layers.overlay(&sample).map_err(|error| explain("cannot mount one", error))?;
        }
        Ok(layers)
    }

    /// Overlays a folder. One with mounts in it would lose them, so its subfolders are covered instead.
    fn cover(&mut self, folder: &Path, mount_points: &[PathBuf]) {
        if self.budget == 0 || self.mounts.iter().any(|(done, _)| done == folder) {
            return;
        }
        if !mount_points.iter().any(|point| point != folder && point.starts_with(folder)) {
            self.budget -= 1;
            let overlay = self.overlay(folder);
            self.mounts.extend(overlay.map(|overlay| (folder.to_owned(), overlay)));
        } else if !SYSTEM.iter().chain(&SPECIAL).any(|tree| folder.starts_with(tree)) {
            subfolders(folder).for_each(|inner| self.cover(&inner, mount_points));
        }
    }

    fn overlay(&mut self, lower: &Path) -> io::Result<OwnedFd> {
        self.made += 1;
        let [upper, work] = ["upper", "work"].map(|name| self.scratch.join(format!("{name}{}", self.made)));
        fs::create_dir(&upper).and(fs::create_dir(&work))?;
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
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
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
