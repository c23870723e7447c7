//! Recognises the text of an out-of-memory error, and reads its figures.
//!
//! A log can wrap a line anywhere, even inside a number. So the patterns match text in a [`compact`] form, which
//! has no white space.

use std::sync::LazyLock;

use regex::Regex;
use vramscope_report::{Activity, Bytes, Cause, Oom, Requester};

pub use super::wordings::{Message, find};
use super::{regex, wordings::Wording};
use crate::cause::{LARGEST_CONTEXT, cause_in_log};

const SIZE: &str = r"([0-9]+(?:,[0-9]{3})*(?:\.[0-9]*)?(?:bytes|[KMGT]i?B))";

/// In a pattern, `<size>` captures a size.
macro_rules! patterns {
    ($($name:ident = $pattern:expr;)*) => {$(
        static $name: LazyLock<Regex> = LazyLock::new(|| regex(&$pattern.replace("<size>", SIZE)));
    )*};
}

patterns! {
    DEVICE = "GPU([0-9]{1,3})(?:;|hasatotal)|ondevice([0-9]{1,3})would|ondevicecuda:([0-9]{1,3})";
    RANK = "^.{0,300}?local_rank:([0-9]+)|^(?:.{0,60}:)?task([0-9]+):";
    REQUESTED = r"[Tt]riedtoallocate<size>|Requested:<size>|^FailedtoCUDA(?:calloc|hostalloc)(?:async)?<size>|^<size>KVcache|^Unabletoallocate<size>|^Invalidbuffersize:<size>|^Outofmemoryallocating<size>|^Freememory.{0,120}?utilization\([0-9.]+,<size>";
    CAPACITY = "<size>totalcapacity|totalcapaci?tyof<size>|Devicelimit:<size>|^Freememory.{0,40}/<size>";
    ALLOCATED = "<size>alreadyallocated|memory<size>isallocated|(?:Currently|MPS)allocated:<size>";
    FREE = r";<size>free|ofwhich<size>isfree|Free\(accordingto\w+\):<size>|availableKVcachememory\(<size>";
    FREE_AT_START = r"^Freememory.{0,30}?\(([0-9.]+)/";
    SHARED = "^outofresource:.{0,200}?Required:([0-9]+),?Hardwarelimit:([0-9]+)";
    OTHER = "otherallocations:<size>";
    RESERVED = "<size>reservedintotal";
    CACHED = "<size>cached|and<size>isreservedby";
    LIMIT = "<size>allowed|maxallowed:<size>";
    OWN = "thisprocesshas<size>";
    PROCESS = "Process[0-9]+has<size>";
}

/// Keeps only the visible ASCII characters. That also drops the boxes that are drawn around tracebacks.
pub fn compact(text: &str) -> String {
    // A log in JSON has its line breaks escaped.
    text.split(r"\n").flat_map(str::chars).filter(char::is_ascii_graphic).collect()
}

/// The first error in text as it was printed.
pub fn parse(text: &str) -> Option<Oom> {
    let compact = compact(text);
    find(&compact).first().map(|message| message.read(&compact[message.start..], None))
}

impl Message {
    /// Its figures, and the cause that they support. `compact` begins where the error does.
    pub fn read(&self, compact: &str, during: Option<Activity>) -> Oom {
        let Wording { id, cause, probable, .. } = self.wording;
        let oom = Oom {
            reported_by: Some(id.clone()),
            requested_by: (id == "nccl").then_some(Requester::Nccl),
            probable: *probable,
            during,
            ..figures(compact)
        };
        let by_figures = match cause_in_log(&oom) {
            _ if compact.contains("allocatemorethan1EB") => Cause::RequestTooLarge,
            Cause::Full | Cause::Fragmentation | Cause::Unknown if during == Some(Activity::Evaluation) => {
                Cause::Growth
            }
            cause => cause,
        };
        let rank = first_group(&RANK, compact).filter(|_| *cause == Some(Cause::HostMemory));
        Oom { cause: cause.unwrap_or(by_figures), rank: rank.and_then(|rank| rank.parse().ok()), ..oom }
    }
}

fn figures(compact: &str) -> Oom {
    if let Some((_, sizes)) = SHARED.captures(compact).map(|found| found.extract::<2>()) {
        let [requested, limit] = sizes.map(parse_size);
        return Oom { requested, limit, ..Oom::default() };
    }
    let size = |pattern: &Regex| first_group(pattern, compact).and_then(parse_size);
    let (allocated, capacity) = (size(&ALLOCATED), size(&CAPACITY));
    let reserved = size(&RESERVED).or_else(|| Some(allocated? + size(&CACHED)?));
    let at_start = || parse_size(&format!("{}GiB", first_group(&FREE_AT_START, compact)?));
    // Under WSL and in some containers, the driver gives figures that no card could have.
    let is_possible = |size: &Bytes| capacity.is_none_or(|capacity| *size <= capacity);
    let process = reserved.and_then(|reserved| process_total(compact, reserved)).filter(is_possible);
    Oom {
        device: first_group(&DEVICE, compact).and_then(|index| index.parse().ok()),
        requested: size(&REQUESTED),
        capacity,
        allocated,
        reserved,
        free: size(&FREE).or_else(at_start).filter(is_possible),
        limit: size(&LIMIT),
        process: process.or_else(|| Some(allocated? + size(&OTHER)?)),
        ..Oom::default()
    }
}

/// All that the process held. A figure below its allocator's part is wrong: some containers give 0 bytes.
fn process_total(compact: &str, reserved: Bytes) -> Option<Bytes> {
    if let Some(own) = first_group(&OWN, compact) {
        return parse_size(own).filter(|own| *own >= reserved);
    }
    // In a container, PyTorch cannot tell which of the listed processes is its own.
    let listed = PROCESS.captures_iter(compact).filter_map(|found| parse_size(&found[1]));
    let large_enough: Vec<_> = listed.filter(|held| *held >= reserved).collect();
    let is_only_one = large_enough.len() == 1;
    large_enough.into_iter().min().filter(|smallest| is_only_one || *smallest <= reserved + LARGEST_CONTEXT)
}

fn first_group<'a>(pattern: &Regex, text: &'a str) -> Option<&'a str> {
    pattern.captures(text)?.iter().skip(1).flatten().next().map(|group| group.as_str())
}

/// PyTorch's units are binary, even where it writes GB.
fn parse_size(size: &str) -> Option<Bytes> {
    size.replace(',', "").trim_end_matches("bytes").trim_end_matches(['i', 'B']).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn talk_of_memory_is_no_error() {
        for text in [
            "MemoryError: out of memory",
            "if 'CUDA out of memory' in str(error):",
            "\"OOMKilled\": false, exit code 1370",
            "out of resource: shared memory, Required: 9, Hardware limit: 8. Ignoring this choice.",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn the_list_of_processes_says_whose_memory_is_outside_the_allocator() {
        let read = |processes: &str| {
            let oom = parse(&format!(
                "CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which \
                 0 bytes is free. {processes} Of the allocated memory 30.00 GiB is allocated by PyTorch, and \
                 0 bytes is reserved by PyTorch but unallocated."
            )).unwrap();
            (oom.process.map(|size| size.0 >> 30), oom.cause)
        };
        assert_eq!(read("this process has 80.00 GiB"), (Some(80), Cause::OutsideAllocator));
        assert_eq!(read("Process 7 has 80.00 GiB"), (Some(80), Cause::OutsideAllocator));
        assert_eq!(
            read("Process 7 has 49.00 GiB Process 8 has 31.00 GiB"),
            (Some(31), Cause::OtherProcesses)
        );
        assert_eq!(read("Process 7 has 45.00 GiB Process 8 has 35.00 GiB"), (None, Cause::OutsideAllocator));
        assert_eq!(read("this process has 0 bytes"), (None, Cause::OutsideAllocator));
        assert_eq!(read("this process has 17179869184.00 GiB"), (None, Cause::OutsideAllocator));
    }

    #[test]
    fn a_line_that_is_wrapped_inside_a_number_keeps_its_figure() {
        let oom = parse("CUDA out of memory. Tried to allocate 1\n2.00 GiB (GPU 1; 8.00 GiB total capacity")
            .unwrap();
        assert_eq!((oom.requested, oom.device), (Some(Bytes::gib(12)), Some(1)));
        assert_eq!(oom.cause, Cause::RequestTooLarge);
    }
}
