//! Enters Linux namespaces, with privileges or without.

use std::{fs, io};

use rustix::{
    process::{getgid, getuid},
    thread::{CapabilitySet, UnshareFlags, capabilities, unshare_unsafe},
};

/// Whether the program will be outside any user namespace, where it knows every user and group.
pub fn is_true_root() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map");
    is_privileged() && map.map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// Whether namespaces can be had without a new user namespace. Root in a rootless container can.
fn is_privileged() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Enters new namespaces for mounts, and for System V's shared memory and the message queues.
pub fn enter() -> io::Result<()> {
    let (user, group, privileged) = (getuid().as_raw(), getgid().as_raw(), is_privileged());
    let mut flags = UnshareFlags::NEWNS | UnshareFlags::NEWIPC;
    flags.set(UnshareFlags::NEWUSER, !privileged);
    // SAFETY: no flag unshares the file descriptors, which is what could be unsound.
    unsafe { unshare_unsafe(flags) }?;
    if !privileged {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    Ok(())
}
