//! A snapshot, in the form that the analysis works on.

use vramscope_diagnose::Owner;
use vramscope_report::{Line, Oom};

/// The id of the pool of every segment that is in no private one.
pub const DEFAULT_POOL: [u64; 2] = [0, 0];

pub struct Snapshot {
    pub(crate) devices: Vec<DeviceRecord>,
    pub(crate) frames: Vec<Frame>,
    /// Indices into `frames`, innermost first. The first stack is the empty one.
    pub(crate) stacks: Vec<Vec<u32>>,
    /// The failed allocations, as the run that saved it explained them.
    pub(crate) explained: Vec<Oom>,
    /// The value that `PYTORCH_CUDA_ALLOC_CONF` had.
    pub allocator_settings: Option<String>,
}

#[derive(Default)]
pub struct DeviceRecord {
    pub index: u32,
    pub segments: Vec<Segment>,
    pub events: Vec<Event>,
    pub annotations: Vec<Annotation>,
    /// Whether the frees were not recorded, so that the allocations had to be dropped too.
    pub lacks_frees: bool,
}

pub struct Frame {
    pub function: String,
    pub place: Line,
    pub owner: Owner,
}

pub struct Segment {
    pub size: u64,
    pub stream: u64,
    pub pool: [u64; 2],
    pub is_expandable: bool,
    pub blocks: Vec<Block>,
}

pub struct Block {
    pub address: u64,
    pub size: u64,
    pub requested: u64,
    pub state: State,
    pub stack: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Allocated,
    /// Freed by the program, and still in use by another stream.
    AwaitingFree,
    Free,
}

#[derive(Clone, Copy)]
pub struct Event {
    pub action: Action,
    /// For [`Action::OutOfMemory`], the bytes that were free on the card.
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    /// Microseconds; 0 before torch 2.2.
    pub time: u64,
    pub stack: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Allocate,
    /// The program is done with a block, which another stream may still be using.
    RequestFree,
    /// The memory can be used again.
    Free,
    /// A segment is allocated, or an expandable one grows.
    Reserve,
    Release,
    OutOfMemory,
    Other,
}

/// One end of a `record_function` range.
pub struct Annotation {
    pub name: String,
    pub time: u64,
    pub is_start: bool,
}

impl Snapshot {
    /// Innermost first.
    pub(crate) fn stack(&self, stack: u32) -> impl DoubleEndedIterator<Item = &Frame> + Clone {
        self.stacks[stack as usize].iter().map(|frame| &self.frames[*frame as usize])
    }
}

impl DeviceRecord {
    /// The blocks of the final state.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.segments.iter().flat_map(|segment| &segment.blocks)
    }

    pub fn live_blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks().filter(|block| block.state != State::Free)
    }

    pub fn has_trace(&self) -> bool {
        self.events.iter().any(|event| event.action == Action::Allocate)
    }
}

impl Segment {
    pub fn bytes(&self, wanted: impl Fn(State) -> bool) -> u64 {
        self.blocks.iter().filter(|block| wanted(block.state)).map(|block| block.size).sum()
    }
}
