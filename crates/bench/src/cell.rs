//! Measures one batch and length, eager and as a CUDA graph.

use vramscope_diagnose::logs::message;
use vramscope_gpus::VirtualGpu;
use vramscope_judge::{Pressure, set_verdict};
use vramscope_launch::{Result, Worker};
use vramscope_monitor::Driver;
use vramscope_plan::Shape;
use vramscope_protocol::{
    job::Resolved,
    worker::{RealCard, Sample, Settled, Trial, TrialFailed},
};
use vramscope_report::{Caveat, CaveatKind, Device, Graph, Host, Latency, Mode, Oom, Run, Source, Timing};

use crate::{
    Bench, neighbours,
    statistics::{self, Work},
    trial::{self, Outcome},
};

pub struct Cells<'a> {
    pub bench: &'a Bench,
    pub resolved: &'a Resolved,
    pub worker: Worker,
    /// With none, the work runs on the CPU.
    pub card: Option<RealCard>,
    pub driver: Option<Driver>,
}

impl Cells<'_> {
    pub fn measure(&mut self, Shape { batch, length }: Shape) -> Result<Run> {
        let source = match VirtualGpu::from_env() {
            Some(_) if self.card.is_some() => Source::Virtual,
            _ => Source::Measured,
        };
        let mut run = Run { source, batch: Some(batch), length, ..Run::default() };
        run.caveats.extend(self.other_processes());

        let eager = Trial { batch, length, graph: false };
        match trial::run(eager, &self.bench.method, &mut self.worker)? {
            Outcome::Failed(failed) => note_failure(failed, &mut run),
            Outcome::Measured(settled, samples) => {
                self.note_memory(&settled, &mut run);
                let timing = Timing {
                    eager: self.latency(&settled, &samples, &mut run),
                    cuda_graph: self.measure_graph(Trial { graph: true, ..eager }, &mut run)?,
                };
                run.caveats.extend(self.other_processes());
                run.timing = (source == Source::Measured).then_some(timing);
            }
        }
        Ok(run)
    }

    /// Notes the graph's memory, or why there is none, in `run`.
    fn measure_graph(&mut self, trial: Trial, run: &mut Run) -> Result<Option<Latency>> {
        if self.card.is_none() {
            return Ok(None);
        }
        let reason = if self.resolved.mode == Mode::Forward {
            match trial::run(trial, &self.bench.method, &mut self.worker)? {
                Outcome::Measured(settled, samples) => {
                    let Settled { peak_allocated, peak_reserved, .. } = settled;
                    run.cuda_graph = Some(Graph { peak_allocated, peak_reserved, error: None });
                    run.caveats.extend(settled.other_attention.as_deref().map(attention_caveat));
                    return Ok(self.latency(&settled, &samples, run));
                }
                Outcome::Failed(failed) if failed.failure.out_of_memory => "out of memory".into(),
                Outcome::Failed(failed) => failed.failure.message,
            }
        } else {
            "only --mode forward is captured".into()
        };
        run.cuda_graph = Some(Graph { error: Some(reason), ..Graph::default() });
        Ok(None)
    }

    fn note_memory(&self, settled: &Settled, run: &mut Run) {
        match &self.card {
            Some(card) => run.devices.push(Device {
                index: card.index,
                capacity: Some(card.capacity),
                load_allocated: Some(settled.loaded),
                peak_allocated: settled.peak_allocated,
                peak_reserved: settled.peak_reserved,
                ..Device::default()
            }),
            None => {
                let (weights, peak_resident) = (Some(settled.loaded), Some(settled.peak_resident));
                run.host = Some(Host { weights, peak_resident, ..Host::default() })
            }
        }
        set_verdict(run, Pressure { cache_freed: settled.cache_freed, ..Pressure::default() });
    }

    fn latency(&self, settled: &Settled, samples: &[Sample], run: &mut Run) -> Option<Latency> {
        let job = &self.bench.job;
        let batch = run.batch? * job.accumulate.unwrap_or(1);
        let work = Work { batch, length: settled.tokens, new_tokens: self.resolved.new_tokens };
        let latency = statistics::summarize(samples, work);
        let noise = latency.as_ref().and_then(statistics::noise).filter(|_| run.source == Source::Measured);
        run.caveats.extend(noise.map(|message| Caveat::new(CaveatKind::Noise, message)));
        latency
    }

    fn other_processes(&self) -> Option<Caveat> {
        neighbours::warning(self.driver.as_ref(), &self.card.as_ref()?.uuid)
    }
}

fn attention_caveat(difference: &str) -> Caveat {
    let message = format!(
        "The graph takes another attention path: it {difference}. The kernels may differ, so the gap between the \
         graph and the eager pass is not the cost of launches alone."
    );
    Caveat::new(CaveatKind::Model, message)
}

fn note_failure(TrialFailed { failure, mut allocations }: TrialFailed, run: &mut Run) {
    // A trial has no probe, so only PyTorch's message says what the process held.
    if let Some(last) = allocations.last_mut() {
        last.process = message::parse(&failure.message).and_then(|oom| oom.process);
    }
    let with_cause = |oom: Oom| Oom { cause: vramscope_diagnose::cause(&oom), ..oom };
    run.ooms = allocations.into_iter().map(Oom::from).map(with_cause).collect();
    run.error = Some(failure.message).filter(|_| run.ooms.is_empty() || !failure.out_of_memory);
    set_verdict(run, Pressure { ran_out: failure.out_of_memory, ..Pressure::default() });
}
