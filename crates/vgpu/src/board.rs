//! Lets the processes of one run see what each other holds, as NVML would show it.
//!
//! Each keeps a small file beside the records, with the bytes that it holds on every card.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process,
};

use vramscope_record::FOLDER_VARIABLE;

fn folder() -> Option<PathBuf> {
    env::var_os(FOLDER_VARIABLE).map(|records| Path::new(&records).join("board"))
}

/// This process's file.
pub struct Notice(File);

impl Notice {
    pub fn post() -> Option<Self> {
        let folder = folder()?;
        fs::create_dir_all(&folder)
            .and_then(|()| File::create(folder.join(process::id().to_string())))
            .ok()
            .map(Self)
    }

    pub fn update(&self, card: u32, held: u64) {
        // The board decides no allocation, so a full disk is left for the record to report.
        let _ = self.0.write_all_at(&held.to_le_bytes(), u64::from(card) * 8);
    }
}

/// The other living processes on a card, and what each holds.
pub fn others(card: u32) -> Vec<(u32, u64)> {
    let read = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok().filter(|pid| *pid != process::id())?;
        // A process that has ended has no command line, even before its parent has waited for it.
        fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|command| !command.is_empty())?;
        let mut held = [0; 8];
        File::open(entry.path()).ok()?.read_exact_at(&mut held, u64::from(card) * 8).ok()?;
        Some((pid, u64::from_le_bytes(held))).filter(|(_, held)| *held > 0)
    };
    folder().into_iter().flat_map(fs::read_dir).flatten().flatten().filter_map(read).collect()
}
