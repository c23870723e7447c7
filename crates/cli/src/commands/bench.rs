use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::{Args, value_parser};
use vramscope_bench::Bench;
use vramscope_render::text::plain;
use vramscope_report::{Method, Report};

use crate::{
    flags::{self, PythonFlag, WorkloadFlags},
    outputs::Outputs,
    progress,
    results::Results,
    status::{Status, bad_input},
};

/// No more of a text file is read.
const MAX_TEXT: u64 = 1 << 20;

/// How fast is it? Latency, throughput and memory over batch and length, on the real device
#[derive(Args)]
#[command(after_help = "Without --batch and --length, it runs batches 1,8,32 by lengths 10,50,100,500.")]
pub struct Arguments {
    #[command(flatten)]
    python: PythonFlag,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    method: MethodFlags,

    /// Put the virtual GPU's prediction beside each measured cell
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    outputs: Outputs,

    /// The folder that keeps every table and its JSON
    #[arg(long, value_name = "FOLDER", default_value = "results")]
    results: PathBuf,

    /// Save nothing in that folder
    #[arg(long)]
    no_save: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Method")]
struct MethodFlags {
    /// cpu, cuda or cuda:N; auto is CUDA if there is a card
    #[arg(long, default_value = "auto", value_parser = device)]
    device: String,

    /// Use random weights, so that only the config is needed
    #[arg(long)]
    random_weights: bool,

    /// Real text, or a file of it, to repeat or cut to each length [default: random tokens]
    #[arg(long)]
    text: Option<String>,

    /// Calls to make before timing [default: up to 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=1_000_000))]
    warmup: Option<u32>,

    /// Calls to time [default: enough for a stable median, within the time budget]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    iterations: Option<u32>,

    /// The most time to spend timing each cell, eager and again as a graph
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = flags::values::seconds)]
    time_budget: std::time::Duration,

    /// Let float32 matrix products use TensorFloat-32
    #[arg(long)]
    tf32: bool,

    /// CPU threads [default: PyTorch's choice]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
    threads: Option<u32>,

    /// The seed for random weights and tokens
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
}

impl MethodFlags {
    fn method(&self) -> Result<Method> {
        Ok(Method {
            device: self.device.clone(),
            random_weights: self.random_weights,
            text: self.text.as_deref().map(text).transpose()?,
            seed: self.seed,
            tf32: self.tf32,
            threads: self.threads,
            warmup: self.warmup,
            iterations: self.iterations,
            time_budget: self.time_budget.as_secs_f64(),
        })
    }
}

fn device(text: &str) -> Result<String, &'static str> {
    match (text, text.trim_start_matches("cuda:").parse::<u8>()) {
        ("auto" | "cpu" | "cuda", _) => Ok(text.into()),
        (_, Ok(index)) => Ok(format!("cuda:{index}")),
        _ => Err("expected auto, cpu, cuda or cuda:N"),
    }
}

/// The contents of the file of this name, or else the words themselves.
fn text(given: &str) -> Result<String> {
    let looks_like_a_file = !given.contains(' ') && (given.contains('/') || given.ends_with(".txt"));
    if !Path::new(given).exists() && !looks_like_a_file {
        return Ok(given.into());
    }
    let mut bytes = Vec::new();
    let read = File::open(given).and_then(|file| file.take(MAX_TEXT).read_to_end(&mut bytes));
    read.map_err(|error| {
        bad_input(format!("cannot read {given}: {}. Give --text a file or words", error.kind()))
    })?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n"))
}

impl Arguments {
    pub fn run(self) -> Result<Status> {
        let mut report = Report::new();
        let job = self.workload.job(1, &Default::default(), &mut report.assumed)?;
        let sizes = self.workload.sizes()?;
        if sizes.media().len() > 1 {
            return Err(bad_input(
                "bench takes lists for --batch and --length alone. Give one of each other size",
            ));
        }
        let mut inputs = self.workload.inputs();
        inputs.extend(self.method.text.iter().map(PathBuf::from));
        self.outputs.check(&inputs)?;
        let mut results = (!self.no_save).then(|| Results::new(&self.results)).transpose()?;

        let method = self.method.method()?;
        let bench = Bench { python: self.python.path(), job, method, sizes, check: self.check };
        bench.run(&mut report, &mut progress::bar(), &mut |so_far| {
            // A failure here is no reason to stop measuring. If it lasts, the last save reports it.
            let _ = (self.outputs.save_files(so_far), results.as_mut().map(|results| results.save(so_far)));
        })?;

        report.interrupted = vramscope_launch::was_interrupted();
        let saved = results.as_mut().map(|results| results.save(&report)).transpose();
        self.outputs.deliver(&report, false)?;
        if let Some(table) = saved? {
            let _ = writeln!(io::stderr(), "Saved as {}, and as .json.", plain(&table.to_string_lossy()));
        }
        Ok(Status::of(&report))
    }
}
