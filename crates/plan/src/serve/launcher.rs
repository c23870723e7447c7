//! Starts engines. Each needs a new process, since vLLM keeps what it learnt of the card at import.

use std::sync::Mutex;

use vramscope_gpus::VirtualGpu;
use vramscope_judge::Contacts;
use vramscope_launch::{Error, Result, Scratch, Worker};
use vramscope_protocol::worker::{Reply, Request, Role};
use vramscope_report::{Guard, Report, Run};

use super::{EngineFlags, Serve, flags::LENGTH, speed};

pub struct Launcher<'a> {
    pub serve: &'a Serve,
    pub guard: Guard,
    /// The contacts of every engine so far, and the versions and settings that they have recorded.
    pub seen: Mutex<(Contacts, Report)>,
}

impl Launcher<'_> {
    /// Starts one engine on cards of this kind, and waits until it has served its requests or failed.
    pub fn start(&self, gpu: VirtualGpu, flags: &EngineFlags) -> Result<Run> {
        let Serve { python, model, new_tokens, network, .. } = self.serve;
        let mut scratch = Scratch::new(Some(VirtualGpu { count: flags.cards()?, ..gpu }))?;
        scratch.network = network.clone();
        let worker = Worker::start(python, Role::Serve, scratch, self.guard)?;
        let request =
            Request::StartEngine { model: model.clone(), flags: flags.words(), new_tokens: *new_tokens };
        let (reply, findings, ending, contacts) = worker.run_to_end(&request)?;
        let (all_traffic, setup) = &mut *self.seen.lock().expect("nothing panics under this lock");
        all_traffic.extend(contacts);
        findings.describe_setup(setup);

        let mut run = findings.judge(ending);
        if let Some(serving) = &mut run.serving {
            serving.settings.model.clone_from(model);
            run.length = Some(serving.settings.length);
            if let Some(Reply::Served(served)) = reply {
                serving.requests_served = Some(served.requests);
                serving.speed = Some(speed::estimate(&served, &serving.settings, gpu));
            }
        }
        Ok(run)
    }

    /// Starts an engine, and if one request is too long, starts it again at the longest length that vLLM names.
    /// vLLM forecasts that before its warm-up, which takes more from the cache, so it may refuse again.
    pub fn start_and_find_longest(&self, gpu: VirtualGpu, flags: &EngineFlags) -> Result<Run> {
        let mut run = self.start(gpu, flags)?;
        if let Some(serving) = &mut run.serving
            && let Some(forecast) = serving.longest_length
        {
            let again = match self.start(gpu, &flags.with(&[LENGTH.into(), forecast.to_string()])) {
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
