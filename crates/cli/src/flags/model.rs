use std::path::PathBuf;

use clap::{Args, builder::NonEmptyStringValueParser};
use vramscope_protocol::job::Job;

use super::values::one_of;

const DTYPES: &[&[&str]] =
    &[&["float32", "fp32", "float"], &["float16", "fp16", "half"], &["bfloat16", "bf16", "bfloat"]];

#[derive(Args)]
pub struct ModelFlags {
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    revision: Option<String>,

    /// The type of the weights [default: the config's]
    #[arg(long, value_parser = one_of(DTYPES))]
    dtype: Option<String>,

    /// sdpa, eager, or another that transformers knows [default: its own choice]
    #[arg(long, value_name = "NAME")]
    attention: Option<String>,

    /// The kind of model, such as causal, embedding or speech [default: from the config]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    task: Option<String>,

    /// Run the model through torch.compile
    #[arg(long)]
    compile: bool,

    /// Run the code that comes with the model
    #[arg(long)]
    trust_remote_code: bool,
}

impl ModelFlags {
    pub fn apply(&self, model: &str, job: Job) -> Job {
        Job {
            model: model.into(),
            revision: self.revision.clone(),
            task: self.task.clone(),
            dtype: self.dtype.clone(),
            attention: self.attention.clone(),
            trust_remote_code: self.trust_remote_code,
            compile: self.compile,
            ..job
        }
    }

    /// The files that the model may be read from.
    pub fn files(model: &str) -> Vec<PathBuf> {
        let model = PathBuf::from(model);
        vec![model.join("config.json"), model.join("model_index.json"), model]
    }
}
