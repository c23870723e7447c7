//! From a pickle to a snapshot, in any of the forms that PyTorch has written.

use std::{collections::BTreeMap, env, io::Read, mem};

use rustc_hash::FxHashMap;
use vramscope_diagnose::Owner;
use vramscope_report::Line;

use crate::{
    MAX_DEVICES, MAX_SIZE,
    error::{Error, Result},
    model::{Action, Annotation, Block, DEFAULT_POOL, DeviceRecord, Event, Frame, Segment, Snapshot, State},
    pickle::{self, Extractor, Heap, Kind, Value},
};

const MAX_TOTAL: u64 = 1 << 62;
/// Dicts are searched in order, and those of a snapshot have a dozen keys.
const MAX_KEYS: usize = 100;

/// Gives each word a value that is known before the file is read, so that matching one is comparing integers.
macro_rules! words {
    ($($name:ident)*) => {
        const WORDS: &[&str] = &[$(stringify!($name)),*];
        #[allow(non_upper_case_globals, non_camel_case_types, clippy::upper_case_acronyms)]
        mod word {
            enum Index { $($name),* }
            $(pub const $name: super::Value = super::Value::known_text(Index::$name as usize);)*
        }
    };
}

words! {
    segments device_traces allocator_settings external_annotations PYTORCH_CUDA_ALLOC_CONF vramscope_ooms
    device address total_size stream segment_pool_id is_expandable blocks
    size requested_size state history real_size frames filename name line active_allocated inactive
    action addr device_free time_us stage START
    alloc free free_requested free_completed segment_alloc segment_map segment_free segment_unmap oom
}

/// Takes the events out of the pickle as it is read.
#[derive(Default)]
struct Events {
    events: Vec<Event>,
    /// The list of frames of each event, until it is known which lists are the same.
    frames: Vec<Value>,
    /// Whether an event that moves memory has no size that can be read.
    lacks_a_size: bool,
}

impl Extractor for Events {
    #[inline]
    fn extract(&mut self, heap: &Heap, items: &[Value]) -> Option<u32> {
        let mut event = Event { action: Action::Other, address: 0, size: 0, stream: 0, time: 0, stack: 0 };
        let (mut action, mut size, mut frames) = (None, None, Value::NONE);
        for &[key, value] in items.as_chunks().0 {
            let number = || heap.unsigned(value).unwrap_or(0);
            match key {
                word::action => action = Some(value),
                word::addr | word::device_free => event.address = number(),
                word::size => size = heap.unsigned(value),
                word::stream => event.stream = number(),
                word::time_us => event.time = number(),
                word::frames => frames = value,
                _ => {}
            }
        }
        event.action = match action? {
            word::alloc => Action::Allocate,
            word::free_completed | word::free => Action::Free,
            word::free_requested => Action::RequestFree,
            word::segment_alloc | word::segment_map => Action::Reserve,
            word::segment_free | word::segment_unmap => Action::Release,
            word::oom => Action::OutOfMemory,
            _ => Action::Other,
        };
        self.lacks_a_size |= size.is_none() && event.action != Action::Other;
        self.events.push(Event { size: size.unwrap_or(0), ..event });
        self.frames.push(frames);
        Some(self.events.len() as u32 - 1)
    }
}

pub fn snapshot(reader: impl Read) -> Result<Snapshot> {
    let (mut heap, mut events) = (Heap::with_texts(WORDS), Events::default());
    let (root, length) = pickle::load(reader, &mut heap, &mut events)?;
    let (frames, frame_indices, stack_indices, devices) = Default::default();
    let mut decoder = Decoder {
        heap: &heap,
        working_directory: format!("{}/", env::current_dir().unwrap_or("/".into()).display()),
        visits_left: length,
        total: 0,
        devices,
        frames,
        frame_indices,
        stacks: vec![vec![]],
        stack_indices,
    };

    let segments = decoder.get(root, word::segments).unwrap_or(root);
    for &segment in heap.sequence(segments).ok_or(Error::NotASnapshot("it has no list of segments"))? {
        decoder.segment(segment)?;
    }
    decoder.traces(root, events)?;
    for &annotation in decoder.list(root, word::external_annotations)? {
        decoder.annotation(annotation)?;
    }
    let settings = decoder.get(root, word::allocator_settings);
    let settings =
        settings.and_then(|settings| heap.text(decoder.get(settings, word::PYTORCH_CUDA_ALLOC_CONF)?));
    let explained = decoder.get(root, word::vramscope_ooms).and_then(|ooms| heap.text(ooms));
    let explained = explained.map_or(Ok(Vec::new()), |ooms| serde_json::from_str(&ooms));
    decoder.devices.retain(|_, device| !device.segments.is_empty() || !device.events.is_empty());
    decoder.devices.values_mut().for_each(DeviceRecord::allow_for_skipped_frees);
    Ok(Snapshot {
        devices: decoder.devices.into_values().collect(),
        frames: decoder.frames,
        stacks: decoder.stacks,
        explained: explained.map_err(|_| Error::NotASnapshot("its `vramscope_ooms` are damaged"))?,
        allocator_settings: settings.filter(|settings| !settings.is_empty()),
    })
}

struct Decoder<'a> {
    heap: &'a Heap,
    /// The working directory, which is left off the paths that are in it.
    working_directory: String,
    /// How many more items may be visited. Lists can be shared, so a small file could expand to a huge snapshot.
    visits_left: u64,
    /// The sum of all sizes so far.
    total: u64,
    devices: BTreeMap<u32, DeviceRecord>,
    frames: Vec<Frame>,
    /// This and `stack_indices` are keyed by the address and number of the items, which equal containers share.
    frame_indices: FxHashMap<(*const Value, usize), u32>,
    stacks: Vec<Vec<u32>>,
    stack_indices: FxHashMap<(*const Value, usize), u32>,
}

impl<'a> Decoder<'a> {
    fn get(&self, dict: Value, key: Value) -> Option<Value> {
        let (_, items) = self.heap.items(dict).filter(|(kind, _)| *kind == Kind::Dict)?;
        items.as_chunks().0.iter().take(MAX_KEYS).find_map(|&[found, value]| (found == key).then_some(value))
    }

    fn number(&self, dict: Value, key: Value) -> Option<u64> {
        self.heap.unsigned(self.get(dict, key)?)
    }

    fn count_visits(&mut self, items: usize) -> Result<()> {
        let left = self.visits_left.checked_sub(items as u64);
        self.visits_left = left.ok_or(Error::NotASnapshot("it repeats its own parts without end"))?;
        Ok(())
    }

    /// A list that may be absent.
    fn list(&mut self, dict: Value, key: Value) -> Result<&'a [Value]> {
        let items = self.get(dict, key).and_then(|list| self.heap.sequence(list)).unwrap_or_default();
        self.count_visits(items.len()).map(|()| items)
    }

    #[inline]
    fn size(&mut self, size: Option<u64>) -> Result<u64> {
        let size = size.ok_or(Error::NotASnapshot("a segment or a block has no size"))?;
        self.total += size.min(MAX_SIZE);
        if size < MAX_SIZE && self.total < MAX_TOTAL {
            Ok(size)
        } else {
            Err(Error::NotASnapshot("its sizes are absurd"))
        }
    }

    fn device(&mut self, index: u64) -> Result<&mut DeviceRecord> {
        if index >= MAX_DEVICES as u64 {
            return Err(Error::NotASnapshot("it has too many devices"));
        }
        let index = index as u32;
        Ok(self.devices.entry(index).or_insert_with(|| DeviceRecord { index, ..DeviceRecord::default() }))
    }

    fn segment(&mut self, dict: Value) -> Result<()> {
        let size = self.size(self.number(dict, word::total_size))?;
        let mut address = self.number(dict, word::address).unwrap_or(0);
        let mut blocks = Vec::new();
        for &block in self.list(dict, word::blocks)? {
            let block = self.block(block, address)?;
            address = block.address.wrapping_add(block.size);
            blocks.push(block);
        }
        let pool = match *self.list(dict, word::segment_pool_id)? {
            [first, second] => [first, second].map(|part| self.heap.unsigned(part).unwrap_or(0)),
            _ => DEFAULT_POOL,
        };
        let stream = self.number(dict, word::stream).unwrap_or(0);
        let is_expandable = self.get(dict, word::is_expandable) == Some(Value::TRUE);
        let index = self.number(dict, word::device).ok_or(Error::NotASnapshot("a segment has no device"))?;
        self.device(index)?.segments.push(Segment { size, stream, pool, is_expandable, blocks });
        Ok(())
    }

    /// In early 2023 a block had no address, and its latest use was the first of its `history`.
    fn block(&mut self, dict: Value, next_address: u64) -> Result<Block> {
        let size = self.size(self.number(dict, word::size))?;
        let latest = self.list(dict, word::history)?.first().copied().unwrap_or(dict);
        let stated = self.get(dict, word::requested_size).or(self.get(latest, word::real_size));
        let requested = stated.map_or(Some(size), |stated| self.heap.unsigned(stated));
        let requested = requested.ok_or(Error::NotASnapshot("a block's requested size is no size"))?;
        Ok(Block {
            address: self.number(dict, word::address).unwrap_or(next_address),
            size,
            requested: requested.min(size),
            state: match self.get(dict, word::state) {
                Some(word::active_allocated) => State::Allocated,
                Some(word::inactive) => State::Free,
                Some(_) => State::AwaitingFree,
                None => return Err(Error::NotASnapshot("a block has no state")),
            },
            stack: self.stack(self.get(latest, word::frames).unwrap_or(Value::NONE))?,
        })
    }

    fn traces(&mut self, root: Value, Events { mut events, frames, lacks_a_size }: Events) -> Result<()> {
        if lacks_a_size {
            return Err(Error::NotASnapshot("an event has no size"));
        }
        for (event, frames) in events.iter_mut().zip(frames) {
            if !matches!(event.action, Action::RequestFree | Action::Free | Action::Other) {
                event.stack = self.stack(frames)?;
            }
        }
        let (heap, traces) = (self.heap, self.list(root, word::device_traces)?);
        let traces: Vec<_> = traces.iter().map(|trace| heap.sequence(*trace).unwrap_or_default()).collect();
        if traces.iter().map(|trace| trace.len()).sum::<usize>() > events.len() {
            return Err(Error::NotASnapshot("its traces hold something other than events"));
        }
        for (index, trace) in traces.into_iter().enumerate().filter(|(_, trace)| !trace.is_empty()) {
            let indices = trace.iter().map(|event| heap.extracted(*event));
            // Usually one device has all the events, and they need not be copied.
            let mut own = if indices.clone().eq((0..events.len()).map(Some)) {
                mem::take(&mut events)
            } else {
                let picked: Option<Vec<_>> = indices.map(|index| events.get(index?).copied()).collect();
                picked.ok_or(Error::NotASnapshot("an event has no action"))?
            };
            for event in &mut own {
                match event.action {
                    // A request that failed can be of any size.
                    Action::OutOfMemory => event.address = event.address.min(MAX_SIZE),
                    _ => _ = self.size(Some(event.size))?,
                }
            }
            self.device(index as u64)?.events = own;
        }
        Ok(())
    }

    fn annotation(&mut self, dict: Value) -> Result<()> {
        let name = self.get(dict, word::name).and_then(|name| self.heap.text(name));
        let (time, index) = (self.number(dict, word::time_us), self.number(dict, word::device));
        if let (Some(name), Some(time), Some(index)) = (name, time, index) {
            let is_start = self.get(dict, word::stage) == Some(word::START);
            self.device(index)?.annotations.push(Annotation { name, time, is_start });
        }
        Ok(())
    }

    fn stack(&mut self, list: Value) -> Result<u32> {
        let Some(items) = self.heap.sequence(list).filter(|items| !items.is_empty()) else { return Ok(0) };
        if let Some(&index) = self.stack_indices.get(&(items.as_ptr(), items.len())) {
            return Ok(index);
        }
        self.count_visits(items.len())?;
        let stack = items.iter().filter_map(|frame| self.frame(*frame)).collect();
        self.stacks.push(stack);
        self.stack_indices.insert((items.as_ptr(), items.len()), self.stacks.len() as u32 - 1);
        Ok(self.stacks.len() as u32 - 1)
    }

    fn frame(&mut self, dict: Value) -> Option<u32> {
        let (_, items) = self.heap.items(dict)?;
        if let Some(&index) = self.frame_indices.get(&(items.as_ptr(), items.len())) {
            return Some(index);
        }
        let (file, function) =
            (self.heap.text(self.get(dict, word::filename)?)?, self.heap.text(self.get(dict, word::name)?)?);
        let line = self.number(dict, word::line).and_then(|line| line.try_into().ok()).unwrap_or(0);
        let owner = if is_python(&file) { Owner::of_frame(&file, line) } else { Owner::Internal };
        let file = vramscope_diagnose::import_path(&file);
        let file = file.strip_prefix(&self.working_directory).unwrap_or(file).into();
        self.frames.push(Frame { function, place: Line { file, line }, owner });
        self.frame_indices.insert((items.as_ptr(), items.len()), self.frames.len() as u32 - 1);
        Some(self.frames.len() as u32 - 1)
    }
}

/// A C++ frame has a source file, a library, or `??`. A Python script need have no extension.
fn is_python(file: &str) -> bool {
    let name = file.rsplit(['/', '\\']).next().unwrap_or(file);
    name.ends_with(".py")
        || name.ends_with(".ipynb")
        || name.starts_with('<')
        || (file.contains('/') && !name.contains('.'))
}
