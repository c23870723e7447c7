//! Turns what processes recorded into a run.

use std::{collections::BTreeMap, mem, path::Path};

use vramscope_diagnose::{explain, logs::activity};
use vramscope_gpus::VirtualGpu;
use vramscope_protocol::{
    fact::{Fact, OnMiss},
    journal::{Entry, Origin},
};
use vramscope_record::Record;
use vramscope_report::{Bytes, Caveat, CaveatKind, Gpu, Line, Oom, Report, Run, Source};

use crate::{
    device, estimates, growth,
    host::{self, HostUser},
    managed, measured,
    paths::Paths,
    process::Process,
    serving::Engines,
    sharing::{self, CardUser},
    time::Clocks,
    words,
};

/// Why the interpreter or its packages cannot do the job, with the fix.
pub struct Unusable(pub String);

/// All that the processes of one run recorded.
#[derive(Default)]
pub struct Findings {
    pub run: Run,
    /// What the program printed last, if its output was hidden.
    pub last_line: Option<String>,
    /// Where that output was kept, if vramscope's own code failed.
    pub own_traceback: Option<String>,
    /// What to say if its scratch folder was full, and whether that was seen.
    pub full_scratch: Option<(String, bool)>,
    pub(crate) processes: Vec<Process>,
    pub(crate) facts: Vec<(Fact, Option<Line>)>,
    pub(crate) cache_freed: bool,
    allocations: u64,
    clocks: Clocks,
    versions: BTreeMap<String, String>,
    allocator_settings: Option<String>,
    card: Option<Gpu>,
    on_host: Vec<HostUser>,
}

impl Findings {
    /// Whether steps of a generation were skipped wrongly, so that only a run of them all can answer.
    pub fn has_false_history(&self) -> bool {
        self.facts.iter().any(|(fact, _)| matches!(fact, Fact::Mispredicted | Fact::RanOutInReplay))
    }

    /// Whether this run of every step did the work of a shortened one. With no input, or with the files that
    /// the first left, a program may fail or find nothing to do.
    pub fn can_replace(&self, shortened: &Self, ends_alike: bool) -> bool {
        let has_run_out = !self.run.ooms.is_empty();
        has_run_out || (ends_alike && self.allocations >= shortened.allocations / 10 * 9)
    }

    /// `mirror` is the folder under which the program saw the user's files, if it was not `/`.
    pub fn of(records: &[Record], gpu: Option<VirtualGpu>, mirror: Option<&Path>) -> Result<Self, Unusable> {
        let mut findings = Self::default();
        findings.run.source = if gpu.is_some() { Source::Virtual } else { Source::Measured };
        let paths = Paths::new(mirror);
        let (mut users, mut engines) = (Vec::new(), Engines::default());
        for record in records {
            engines.take(record);
            findings.allocations += record.summary.devices.iter().map(|it| it.allocations).sum::<u64>();
            users.extend(findings.take(record, gpu, &paths)?);
        }
        // What a replay left behind is harmless if that error was the only one, and ended the program.
        let ended_of_it = |process: &Process| process.failures.iter().any(|failure| failure.out_of_memory);
        if findings.run.ooms.len() == 1 && findings.processes.iter().any(ended_of_it) {
            findings.facts.retain(|(fact, _)| *fact != Fact::RanOutInReplay);
        }
        findings.run.estimated_timing = mem::take(&mut findings.clocks).estimate();
        findings.share_cards(users, gpu);
        if let Some(gpu) = gpu {
            engines.describe(&mut findings.run, gpu);
        }
        findings.run.caveats.extend(estimates::nccl_caveat(&findings.run.devices));
        findings.run.caveats.extend(gpu.and_then(|gpu| gpu.card.caveat()));
        findings.run.host = gpu.and_then(|_| host::sum_up(&findings.on_host));
        Ok(findings)
    }

    /// Whether vramscope's own code failed.
    pub fn has_bug(&mut self) -> bool {
        self.processes.iter_mut().flat_map(Process::errors_mut).any(|failure| failure.is_internal)
    }

    /// Writes down what is needed to repeat the run.
    pub fn describe_setup(&self, report: &mut Report) {
        report.versions.extend(self.versions.clone());
        report.allocator_settings = report.allocator_settings.take().or(self.allocator_settings.clone());
        report.gpu = report.gpu.take().or(self.card.clone());
    }

    fn take(
        &mut self,
        record: &Record,
        gpu: Option<VirtualGpu>,
        paths: &Paths,
    ) -> Result<Vec<CardUser>, Unusable> {
        let (mut process, origins) = (Process::of(record), paths.origins(record));
        let mut devices = device::with_allocations(record);
        let (was_probed, mut has_agent) = (!devices.is_empty(), false);
        let line = |id: &u32| origins.get(id).and_then(Origin::line);
        let mut cards = Vec::new();
        for entry in &record.entries {
            match entry {
                Entry::Process { versions, allocator_settings, .. } if process.used_gpu => {
                    has_agent = true;
                    self.versions.extend(versions.clone());
                    self.allocator_settings.clone_from(allocator_settings);
                }
                Entry::Card { index, name, resident_threads, capacity } => {
                    cards.push((*index, name, *resident_threads, *capacity))
                }
                &Entry::Context { index, card, machine } => {
                    process.machine = machine;
                    let device = devices.entry(index).or_default();
                    device.card = Some(card).filter(|_| card != index);
                }
                Entry::Found { fact: fact @ Fact::HookMissing { on_miss: OnMiss::Safety, .. }, .. } => {
                    return Err(Unusable(words::of(fact)));
                }
                Entry::Found { fact, line: given, origin } => {
                    if matches!(fact, Fact::HookMissing { .. }) {
                        log::info!("{}", words::of(fact));
                    }
                    let given = given.as_ref().and_then(|line| paths.shorten(line));
                    self.facts.push((fact.clone(), given.or_else(|| line(origin).cloned())));
                }
                Entry::Oom { allocation, origin, accumulations } => {
                    let (file, line) = line(origin).map(|line| (line.file.clone(), line.line)).unzip();
                    let oom = Oom { rank: process.rank, file, line, ..Oom::from(*allocation) };
                    self.run.ooms.push(explain(oom, &growth::accumulated(accumulations, &origins)));
                    // Its very first allocation may have failed.
                    device::mark_used(devices.entry(allocation.device).or_default());
                }
                Entry::Peaks { index, allocated, reserved } if !was_probed && allocated.0 > 0 => {
                    let device = devices.entry(*index).or_default();
                    (device.peak_allocated, device.peak_reserved) = (Some(*allocated), Some(*reserved));
                    self.unmeasured(
                        "The probe saw no allocation in this torch. The peaks are PyTorch's own, since it was \
                         last told to reset them, and there is no split.",
                    );
                }
                Entry::Clock(reading) => {
                    self.clocks.add(&mut self.run, process.rank.unwrap_or(0), reading, &origins)
                }
                Entry::RanOutIn { functions } => self
                    .run
                    .ooms
                    .last_mut()
                    .into_iter()
                    .for_each(|oom| oom.during = activity::on_stack(functions)),
                Entry::KeptActivations => self.run.could_recompute = true,
                Entry::CacheFreed => self.cache_freed = true,
                Entry::Unusable { message } => return Err(Unusable(message.clone())),
                _ => {}
            }
        }
        if was_probed && !has_agent {
            self.unmeasured(
                "The agent did not start in this process, as happens with Python's -I, -E and -S. Memory has \
                 no labels or lines, and on the virtual GPU tensors have no values.",
            );
        }
        for failure in &mut process.failures {
            failure.message.extend(failure.origin.as_ref().and_then(line).map(|line| format!(" ({line})")));
        }

        for (&index, device) in &mut devices {
            (device.index, device.rank) = (index, process.rank.unwrap_or(0));
            if let Some(&(_, name, threads, capacity)) = cards.iter().find(|card| card.0 == index) {
                (device.capacity, device.context) =
                    (Some(capacity), Some(vramscope_gpus::context_of(name, threads)));
                self.card = Some(Gpu { id: None, name: name.clone(), capacity, count: cards.len() as u32 });
            }
            measured::add_readings(device, record);
            if let Some(gpu) = gpu {
                device::add_ledger(device, record, gpu);
            }
            if was_probed && device.peak_allocated.is_some() {
                device::explain_peak(device, record, &origins);
            }
            self.run.caveats.extend(growth::describe(device, record, &origins, process.stopped));
        }
        self.run.steps = self.run.steps.max(Some(record.summary.steps).filter(|steps| *steps > 0));
        let user = |device| CardUser {
            device,
            machine: process.machine,
            local_rank: process.local_rank,
            life: process.life.clone(),
        };
        let users = devices.into_values().map(user).collect();
        log::debug!("process {}: {process}", record.pid);
        if !process.is_compile_worker {
            let (rank, peaks, life) =
                (process.rank, host::counted(record.summary.host_peaks), process.life.clone());
            self.on_host.push(HostUser { rank, peaks, life });
            self.processes.push(process);
        }
        Ok(users)
    }

    fn share_cards(&mut self, mut users: Vec<CardUser>, gpu: Option<VirtualGpu>) {
        // Real cards are known only by each process's own numbers for them.
        if let Some(gpu) = gpu {
            sharing::add_neighbours(&mut users);
            self.run.caveats.extend(sharing::misplaced(&users, gpu.count));
        }
        for CardUser { device, life, .. } in &mut users {
            managed::spill(device);
            let peaks = host::spilled(device.managed_on_host());
            if peaks.peak_total > Bytes::ZERO {
                self.on_host.push(HostUser { rank: Some(device.rank), peaks, life: life.clone() });
            }
        }
        let before = users.len();
        self.run.devices = sharing::fullest_of_each(users);
        if gpu.is_none() && self.run.devices.len() < before {
            self.unmeasured(
                "Several processes used one card. Each was measured alone; if they run at the same time, their \
                 memory adds up.",
            );
        }
    }

    pub fn unmeasured(&mut self, message: &str) {
        self.run.caveats.push(Caveat::new(CaveatKind::Unmeasured, message));
    }
}
