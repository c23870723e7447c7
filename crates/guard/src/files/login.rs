//! Saves a Hub login that was refreshed during a dry run.
//!
//! The Hub may cancel the old token when it gives out the new one, so to throw the new one away would log
//! the user out. The agent leaves a note of each write that a refresh makes.

use std::{fs, io, path::Path};

use vramscope_protocol::files::LoginChange;

/// Makes the changes that are noted in `folder`, oldest first.
pub fn keep(folder: &Path) -> io::Result<()> {
    let mut notes = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    notes.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    notes.sort();
    for note in notes {
        let LoginChange { path, before, after } = serde_json::from_slice(&fs::read(&note)?)?;
        fs::remove_file(note)?;
        // Any other content is a later login of the user's, or else this one was the program's own.
        if fs::read_to_string(&path).is_ok_and(|content| content == before) {
            fs::write(path, after)?;
        }
    }
    Ok(())
}
