//! Starts engines. Each needs a new process, since vLLM keeps what it learnt of the card at import.

use std::sync::Mutex;

use vramscope_gpus::VirtualGpu;
use vramscope_judge::Contacts;
use vramscope_launch::{Error, Result, Scratch, Worker};
use vramscope_protocol::{
    variables,
    worker::{Reply, Request, Role},
};
use vramscope_report::{Guard, Report, Run};

use super::{Demand, EngineFlags, Serve, flags::LENGTH, speed};

pub struct Launcher<'a> {
    pub serve: &'a Serve,
    pub guard: Guard,
    /// The contacts of every engine so far, and the versions and settings that they have recorded.
    pub seen: Mutex<(Contacts, Report)>,
}

impl Launcher<'_> {
    /// Starts one engine on cards of this kind, puts it through any benchmarks, and waits until it has ended.
    pub fn start(&self, gpu: VirtualGpu, flags: &EngineFlags, demand: Option<&Demand>) -> Result<Run> {
        let Serve { python, model, network, .. } = self.serve;
        let count = flags.cards()?;
        let mut scratch = Scratch::new(Some(VirtualGpu { count, ..gpu }))?;
        scratch.network = network.clone();
        if flags.processes()? < count {
            scratch.set(variables::WORLD_SIZE, count.to_string());
            scratch.set("LOCAL_RANK", "-1");
        }
        let worker = Worker::start(python, Role::Serve, scratch, self.guard)?;
        let (answer, findings, ending, contacts) = worker.run_to_end(|line| {
            line.send(&Request::StartEngine { model: model.clone(), flags: flags.words() })?;
            match line.receive()? {
                Reply::Started(engine) => {
                    demand.map(|demand| speed::estimate(demand, &engine, gpu, line)).transpose()
                }
                other => Err(line.unexpected(&other)),
            }
        })?;
        let (all_traffic, setup) = &mut *self.seen.lock().expect("nothing panics under this lock");
        all_traffic.extend(contacts);
        findings.describe_setup(setup);

        let mut run = findings.judge(ending);
        if let Some(serving) = &mut run.serving {
            serving.settings.model.clone_from(model);
            run.length = Some(serving.settings.length);
            serving.requests_served = answer.as_ref().map(|_| 1);
            serving.command = [vec!["vllm".into(), "serve".into(), model.clone()], flags.words()].concat();
            if let Some((mut speed, users_within_limits)) = answer.flatten() {
                speed.left_out.extend(
                    serving.settings.speculative.then(|| "the draft, and what speculation gains".into()),
                );
                (serving.speed, serving.users_within_limits) = (Some(speed), users_within_limits);
            }
        }
        Ok(run)
    }

    /// Starts an engine, and if one request is too long, starts it again at the longest length that vLLM names.
    /// vLLM forecasts that before its warm-up, which takes more from the cache, so it may refuse again.
    pub fn start_and_find_longest(&self, gpu: VirtualGpu, flags: &EngineFlags) -> Result<Run> {
        let mut run = self.start(gpu, flags, Some(&self.serve.demand))?;
        if let Some(serving) = &mut run.serving
            && let Some(forecast) = serving.longest_length
        {
            let again = match self.start(gpu, &flags.with(&[LENGTH.into(), forecast.to_string()]), None) {
                // The other flags rule that length out.
                Err(Error::Input(_)) => Run::default(),
                other => other?,
            };
            if !again.verdict.finished() {
                serving.longest_length = again.serving.and_then(|serving| serving.longest_length);
                if let Some((first, second)) = run.ooms.last_mut().zip(again.ooms.last())
                    && serving.longest_length.is_some()
                {
                    first.free = second.free;
                }
            }
        }
        Ok(run)
    }
}
