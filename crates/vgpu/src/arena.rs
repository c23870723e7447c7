//! The host memory behind device addresses.

use std::{ffi::c_int, io, ops::Range, ptr};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::ledger::GRANULARITY;

/// One huge anonymous mapping. Only the few bytes whose values are computed are ever touched.
pub struct Arena(MmapRaw);

impl Arena {
    const LARGEST: usize = 32 << 40;

    /// Maps as much as the system allows, and fails if that is less than `minimum` bytes.
    pub fn map(minimum: usize) -> io::Result<Self> {
        let mut size = Self::LARGEST;
        let map = loop {
            match MmapOptions::new().len(size).no_reserve_swap().map_anon() {
                Ok(map) => break map,
                Err(error) if size / 2 < minimum => return Err(error),
                Err(_) => size /= 2,
            }
        };
        // Neither advice changes a result. A huge page would cost 2 MiB for every scalar that is written.
        let _ = (map.advise(Advice::NoHugePage), map.advise(Advice::DontDump));
        Ok(Self(map.into()))
    }

    /// The addresses that may be handed out.
    pub fn range(&self) -> Range<usize> {
        let start = self.0.as_ptr() as usize;
        start.next_multiple_of(GRANULARITY)..(start + self.0.len()) / GRANULARITY * GRANULARITY
    }

    pub fn contains(&self, range: &Range<usize>) -> bool {
        self.range().start <= range.start && range.end <= self.range().end
    }

    /// Returns no bytes for a range that is not device memory.
    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; if self.contains(&range) { range.len() } else { 0 }];
        if !bytes.is_empty() {
            // SAFETY: the range is in our mapping, and the vector is as long as it.
            unsafe { ptr::copy_nonoverlapping(range.start as *const u8, bytes.as_mut_ptr(), bytes.len()) }
        }
        bytes
    }

    pub fn write(&self, address: usize, bytes: &[u8]) {
        if self.contains(&(address..address + bytes.len())) {
            // SAFETY: the range is in our mapping, to which Rust holds no references.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, bytes.len()) }
        }
    }

    pub fn zero(&self, range: Range<usize>) {
        if self.contains(&range) {
            // SAFETY: the range is in our mapping, which is private and anonymous, and Rust holds no references to it.
            unsafe { zero(range, &[&[libc::MADV_DONTNEED]]) }
        }
    }
}

/// Zeroes memory of the program's, which may be of any kind.
///
/// # Safety
/// The range must be writable, and no Rust reference may point into it.
pub unsafe fn zero_on_host(range: Range<usize>) {
    // `MADV_DONTNEED` zeroes only private anonymous pages, which are also the only ones that `MADV_FREE` accepts.
    // `MADV_REMOVE` zeroes shared ones.
    // SAFETY: the caller lets us overwrite the range, and each way fails or leaves zeros.
    unsafe { zero(range, &[&[libc::MADV_FREE, libc::MADV_DONTNEED], &[libc::MADV_REMOVE]]) }
}

/// Zeroes memory. The whole pages of a large range go back to the system, which costs no RAM, by the first of
/// the `ways` whose every advice is taken.
///
/// # Safety
/// As for [`zero_on_host`], and a way that succeeds must leave zeros.
unsafe fn zero(range: Range<usize>, ways: &[&[c_int]]) {
    /// A multiple of every page size that Linux uses.
    const PAGES: usize = 64 << 10;
    let pages = range.start.next_multiple_of(PAGES)..range.end / PAGES * PAGES;
    // SAFETY: every part is within the range, which the caller lets us overwrite.
    unsafe {
        let fill = |part: Range<usize>| ptr::write_bytes(part.start as *mut u8, 0, part.len());
        let is_taken = |advice: &c_int| libc::madvise(pages.start as _, pages.len(), *advice) == 0;
        if pages.len() >= 4 * PAGES && ways.iter().any(|way| way.iter().all(is_taken)) {
            fill(range.start..pages.start);
            fill(pages.end..range.end);
        } else {
            fill(range);
        }
    }
}
