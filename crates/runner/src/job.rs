//! A model and the work to do with it: what is asked, and what the worker makes of it.

use serde::{Deserialize, Serialize};
use vramscope_report::{Assumption, Caveat, CaveatKind, Mode, Model, Report, Workload};

/// What the user asked for. `None` leaves a choice to the model's config.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Job {
    /// A Hub id, a folder or a config file.
    pub model: String,
    pub mode: Mode,
    pub task: Option<String>,
    pub dtype: Option<String>,
    pub attention: Option<String>,
    pub new_tokens: Option<u64>,
    pub memory_fraction: Option<f64>,
    pub trust_remote_code: bool,
    pub compile: bool,
}

/// The job with every choice made.
#[derive(Debug, Deserialize)]
pub struct Resolved {
    class: String,
    parameters: u64,
    task: String,
    dtype: String,
    attention: String,
    /// The longest sequence that the model was made for.
    positions: Option<i64>,
    assumed: Vec<Assumption>,
    caveats: Vec<String>,
}

impl Resolved {
    pub fn describe(&self, job: &Job, report: &mut Report) {
        report.model =
            Some(Model { name: job.model.clone(), class: self.class.clone(), parameters: self.parameters });
        report.workload = Some(Workload {
            mode: job.mode,
            task: self.task.clone(),
            dtype: self.dtype.clone(),
            attention: self.attention.clone(),
            new_tokens: job.new_tokens,
            optimizer: (job.mode == Mode::Train).then(|| "adamw".into()),
            memory_fraction: job.memory_fraction,
            trust_remote_code: job.trust_remote_code,
            compile: job.compile,
        });
        report.assumed.extend(self.assumed.iter().cloned());
    }

    /// The caveats about the model, for a cell of this length.
    pub fn caveats(&self, job: &Job, length: u64) -> impl Iterator<Item = Caveat> {
        let longest = length + job.new_tokens.filter(|_| self.task != "seq2seq").unwrap_or(0);
        let too_long =
            self.positions.filter(|positions| (1..longest as i64).contains(positions)).map(|positions| {
                format!(
                    "The model was made for {positions} tokens, and this is {longest}. A real run may fail."
                )
            });
        self.caveats.iter().cloned().chain(too_long).map(|message| Caveat::new(CaveatKind::Model, message))
    }
}
