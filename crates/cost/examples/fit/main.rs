//! Fits `constants.json` to published tables, and prints the errors that remain. `scripts/fit-costs` runs it.
//!
//! Usage: fit KERNELS TRACES

#[path = "../common/descent.rs"]
mod descent;
mod tables;

use std::{collections::BTreeMap, env, fs, path::Path};

use anyhow::Result;
use serde_json::Value;
use vramscope_cost::{Constants, Model};

use tables::{Sample, Tables, Timed};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/constants.json");
/// Small kernels find their data in the L2 cache, which would push a share past what a card can do. GeForce
/// cards do run a little above their datasheet's clock.
const LIMITS: [(&str, f64); 3] = [("/memory", 0.92), ("bandwidth", 1.0), ("/half", 1.1)];

fn main() -> Result<()> {
    let [_, kernels, traces] = &Vec::from_iter(env::args())[..] else {
        anyhow::bail!("usage: fit KERNELS TRACES");
    };
    let tables = Tables(Path::new(kernels));
    let mut constants: Value = serde_json::from_str(&fs::read_to_string(FILE)?)?;
    let with = |mut samples: Vec<Sample>, groups| {
        samples.extend(tables::traced(Path::new(traces), groups)?);
        anyhow::Ok(samples)
    };
    // Each stage builds on those before it.
    let stages = [
        ("Contiguous kernels", tables.contiguous()?, "chips/{t4,v100,a100,a40,l4,h100}/memory"),
        (
            "Other memory-bound kernels",
            with(tables.patterns()?, &["traffic", "normalization", "optimizers"])?,
            "traffic/patterns/{strided,transposed,softmax,window,irregular}/element \
             traffic/patterns/{softmax,lists}/slowdown traffic/patterns/reduction/serial \
             traffic/patterns/normalization{,_backward}/{slowdown,element,row} \
             traffic/patterns/{,cudnn_}statistics{,_backward}/{slowdown,element,serial}",
        ),
        (
            "16-bit matrix products",
            tables.half_products()?,
            "tensor_cores/{latency,overlap,bandwidth,store,tail} chips/{v100,a100,a40,l40s,h100,h200,b200}/half \
             chips/{l40s,h200,b200}/memory",
        ),
        ("FP8 matrix products", tables.byte_products()?, "chips/{l40s,h100,h200,b200}/byte"),
        (
            "float32 matrix products",
            tables.float32_products()?,
            "cuda_cores/{overlap,bandwidth,store,tail} chips/{t4,v100,a100,l4,h100}/float32",
        ),
        (
            "A server's attention",
            tables.served_attention()?,
            "attention/{latency,overlap,bandwidth,fastest/tile} attention/{flash,fastest}/{share,softmax}",
        ),
        (
            "PyTorch's attention",
            with(tables.pytorch_attention()?, &["attention", "dropout"])?,
            "attention/{flash,efficient}/per_cycle attention/{cudnn,efficient}/softmax attention/cudnn/share \
             attention/{flash,cudnn,efficient}/{backward,tile,changes} attention/float32",
        ),
        (
            "float32 convolutions",
            tables.float32_convolutions()?,
            "convolution/{output,input,weight}/cuda_cores",
        ),
        (
            "Convolutions, alone and in timm's networks",
            with(Vec::new(), &["timm", "convolutions"])?,
            "chips/geforce/{half,memory} convolution/{transpose,transpose_latency,tf32_weight_per_cycle} \
             convolution/{output,input,weight}/{latency,tensor_cores,bandwidth,fewest_channels,gathered} \
             convolution/{output,input,weight}/depthwise_{bandwidth,last,first,place}",
        ),
        ("Collectives over NVLink", tables.nvlink()?, "links/{latency,hop,nvlink}"),
    ];
    println!("| Table | Rows | Mean error |\n|---|--:|--:|");
    for (title, samples, free) in stages {
        descent::descend(
            &mut constants,
            &Vec::from_iter(free.split(' ').flat_map(expand)),
            &LIMITS,
            |constants| {
                ratios(constants, &samples).map(|ratios| mean(ratios.iter().map(|ratio| ratio.ln().abs())))
            },
        )?;
        let error = mean(ratios(&constants, &samples)?.iter().map(|ratio| (ratio - 1.0).abs()));
        println!("| {title} | {} | {:.0}% |", samples.len(), 100.0 * error);
    }
    let constants: Constants = serde_json::from_value(constants)?;
    Ok(fs::write(FILE, serde_json::to_string_pretty(&constants)? + "\n")?)
}

/// `a/{b,c}` stands for the JSON pointers `/a/b` and `/a/c`.
fn expand(pattern: &str) -> Vec<String> {
    let parts = pattern.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
    let Some((before, (choices, after))) = parts else { return vec![format!("/{pattern}")] };
    choices.split(',').flat_map(|choice| expand(&format!("{before}{choice}{after}"))).collect()
}

/// Each sample's estimate, over its measured time.
fn ratios(constants: &Value, samples: &[Sample]) -> Result<Vec<f64>> {
    let constants: Constants = serde_json::from_value(constants.clone())?;
    let mut models = BTreeMap::new();
    let ratio = |Sample { card, timed, seconds }: &Sample| {
        let model = models.entry(card.id.as_str()).or_insert_with(|| Model::with(&constants, card));
        let estimate = match *timed {
            Timed::Kernels(ref works) => works.iter().map(|work| model.time(work).seconds).sum(),
            Timed::Collective(kind, ranks, bytes) => {
                model.collective(kind, model.consecutive(ranks), bytes).seconds
            }
        };
        estimate / seconds
    };
    Ok(samples.iter().map(ratio).collect())
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}
