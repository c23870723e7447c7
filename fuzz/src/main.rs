//! Reads and analyses arbitrary bytes. `scripts/fuzz` runs it.

#![no_main]

use vramscope_snapshot::{Content, read};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(Content::Snapshot(snapshot)) = read(bytes) {
        snapshot.analyse();
        snapshot.replay_script();
    }
});
