//! Turns what processes recorded into a run.

mod device;
mod verdict;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    env,
    path::{Path, PathBuf},
};

use vramscope_gpus::VirtualGpu;
use vramscope_record::{Entry, Origin, Record};
use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Gpu, Line, Oom, Owner, Report, Run, Source};

pub use self::verdict::{Ending, add_need, describe_exit};
use crate::error::{Error, Result};

/// All that the processes of one run recorded.
#[derive(Default)]
pub struct Findings {
    pub run: Run,
    versions: BTreeMap<String, String>,
    allocator_settings: Option<String>,
    card: Option<Gpu>,
    /// The exceptions that nothing caught, and whether each was for want of memory.
    failures: Vec<(String, bool)>,
    cache_freed: bool,
    stopped: bool,
    /// What the program printed last, if its output was hidden.
    pub last_words: Option<String>,
}

impl Findings {
    /// `mirror` is the folder under which the program saw the user's files, if it was not `/`.
    pub fn gather(records: &[Record], gpu: Option<VirtualGpu>, mirror: Option<&Path>) -> Result<Self> {
        let mut findings = Self::default();
        findings.run.source = if gpu.is_some() { Source::Virtual } else { Source::Measured };
        let paths = Paths { here: env::current_dir().unwrap_or_default(), mirror };
        for record in records {
            findings.take(record, gpu, &paths)?;
        }
        findings.merge_devices(gpu);
        Ok(findings)
    }

    /// Writes down what is needed to repeat the run.
    pub fn describe_setup(&self, report: &mut Report) {
        report.versions.extend(self.versions.clone());
        report.allocator_settings = report.allocator_settings.take().or(self.allocator_settings.clone());
        report.gpu = report.gpu.take().or(self.card.clone());
    }

    fn take(&mut self, record: &Record, gpu: Option<VirtualGpu>, paths: &Paths) -> Result<()> {
        let mut origins = HashMap::new();
        let mut devices = device::heard(record, gpu);
        let (was_heard, mut rank) = (!devices.is_empty(), None);
        let place = |origins: &HashMap<u32, Origin>, id: &u32| {
            origins.get(id).and_then(Origin::line).map(|line| (line.file.clone(), line.line)).unzip()
        };
        let mut cards = Vec::new();
        for entry in &record.entries {
            match entry {
                Entry::Origin { id, origin } => {
                    let [user, library] =
                        [&origin.user, &origin.library].map(|line| paths.shorten(line.as_ref()?));
                    origins.insert(*id, Origin { user, library });
                }
                Entry::Process { rank: number, versions, allocator_settings } => {
                    rank = Some(*number);
                    self.versions.extend(versions.clone());
                    self.allocator_settings.clone_from(allocator_settings);
                }
                Entry::Card { index, name, major, capacity } => cards.push((*index, name, *major, *capacity)),
                &Entry::Caveat { kind, ref message, decisive, origin } => {
                    let (file, line) = place(&origins, &origin);
                    self.run.caveats.push(Caveat { kind, message: message.clone(), file, line, decisive });
                }
                Entry::Stuck { message, origin } => {
                    let (file, line) = place(&origins, origin);
                    let place = file.zip(line).map(|(file, line)| format!(" ({file}:{line})"));
                    self.failures.push((format!("{message}{}", place.unwrap_or_default()), false));
                }
                Entry::Oom { oom, origin } => {
                    let (file, line) = place(&origins, origin);
                    self.run.ooms.push(Oom { cause: oom.diagnose(), file, line, ..oom.clone() });
                    // Its very first allocation may have failed.
                    let nothing = Some(Bytes::ZERO);
                    let unused =
                        Device { peak_allocated: nothing, peak_reserved: nothing, ..Device::default() };
                    devices.entry(oom.device.unwrap_or(0)).or_insert(unused);
                }
                Entry::Peaks { index, allocated, reserved } if !was_heard && allocated.0 > 0 => {
                    devices.insert(
                        *index,
                        Device {
                            peak_allocated: Some(*allocated),
                            peak_reserved: Some(*reserved),
                            ..Device::default()
                        },
                    );
                    self.unmeasured(
                        "The probe heard nothing from this torch. The peaks are PyTorch's own, since it was \
                         last told to reset them, and there is no split.",
                    );
                }
                Entry::Peaks { .. } => {}
                Entry::CacheFreed => self.cache_freed = true,
                Entry::Failed { message, out_of_memory } => {
                    self.failures.push((message.clone(), *out_of_memory))
                }
                Entry::Unusable { message } => return Err(Error::Setup(message.clone())),
                Entry::Stopped => self.stopped = true,
            }
        }
        if was_heard && rank.is_none() {
            self.unmeasured(
                "The agent did not start in this process, as happens with Python's -I, -E and -S. Memory has \
                 no labels or lines, and on the virtual GPU tensors have no values.",
            );
        }
        for (index, mut device) in devices {
            (device.index, device.rank) = (index, rank.unwrap_or(0));
            if let Some(&(_, name, major, capacity)) = cards.iter().find(|card| card.0 == index) {
                (device.capacity, device.context) =
                    (Some(capacity), Some(vramscope_gpus::context_for(major)));
                self.card = Some(Gpu { id: None, name: name.clone(), capacity, count: cards.len() as u32 });
            }
            if was_heard {
                device::explain_peak(&mut device, record, &origins);
            }
            self.run.devices.push(device);
        }
        self.run.caveats.extend(device::climbing(record));
        self.run.steps = self.run.steps.max(Some(record.summary.steps).filter(|steps| *steps > 0));
        Ok(())
    }

    /// Keeps the fullest of the processes that had the same rank and card.
    fn merge_devices(&mut self, gpu: Option<VirtualGpu>) {
        let devices = &mut self.run.devices;
        let before = devices.len();
        devices.sort_by_key(|device| (device.rank, device.index, std::cmp::Reverse(device.peak_allocated)));
        devices.dedup_by(|lesser, kept| {
            let same = (lesser.rank, lesser.index) == (kept.rank, kept.index);
            if same {
                kept.peak_reserved = kept.peak_reserved.max(lesser.peak_reserved);
            }
            same
        });
        if devices.len() < before || gpu.is_some_and(|gpu| devices.len() > gpu.count as usize) {
            self.unmeasured(
                "Several processes used one card. Each was counted alone; if they run at the same time, their \
                 memory adds up.",
            );
        }
    }

    pub fn unmeasured(&mut self, message: &str) {
        self.run.caveats.push(Caveat::new(CaveatKind::Unmeasured, message));
    }
}

/// The caveat of a job that ran as one rank.
pub fn lone_rank(size: u32) -> Caveat {
    let message = format!(
        "Rank 0 ran alone, and stands for {size} ranks. Every other was taken to send what it sent. Real ranks \
         differ somewhat, and the stages of a pipeline differ a lot."
    );
    Caveat::new(CaveatKind::Estimated, message)
}

/// Puts the gravest first, and drops repeats. Floats that were read get one note between them.
pub fn tidy(caveats: &mut Vec<Caveat>) {
    let mut seen = HashSet::new();
    caveats.sort_by_key(|caveat| caveat.kind);
    caveats.retain(|caveat| match caveat.kind {
        CaveatKind::UnknownFloat => seen.insert(Caveat::new(caveat.kind, "")),
        _ => seen.insert(caveat.clone()),
    });
}

struct Paths<'a> {
    here: PathBuf,
    mirror: Option<&'a Path>,
}

impl Paths<'_> {
    /// A library's file by its import path, and the user's relative to the working directory.
    fn shorten(&self, line: &Line) -> Option<Line> {
        let path = Path::new(Owner::import_path(&line.file));
        let unmirrored =
            self.mirror.and_then(|root| path.strip_prefix(root).ok()).map(|path| Path::new("/").join(path));
        let path = unmirrored.as_deref().unwrap_or(path);
        Some(Line {
            file: path.strip_prefix(&self.here).unwrap_or(path).to_str()?.to_owned(),
            line: line.line,
        })
    }
}
