//! Fits the constants of a server to the benchmarks in `validation/serving`, and then again without each source.
//!
//! It reads the engines that `scripts/validate` recorded there, and writes `constants.json` and `left_out.json`:
//! `cargo run --release --package vramscope-cost --example serving`.

#[path = "../common/descent.rs"]
mod descent;
mod scheduler;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, thread,
};

use anyhow::{Context, Result};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use vramscope_cost::{
    Constants, Model,
    serving::{Benchmark, Server},
};
use vramscope_protocol::serving::{Lengths, Started};

const CONSTANTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/constants.json");
const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../validation/serving");
/// Every fit starts from these rough values, so that no source that is left out has shaped it.
const PRIORS: [(&str, f64); 16] = [
    ("reading", 0.95),
    ("small_kernels", 3e-6),
    ("routing", 8e-6),
    ("attention", 8e-6),
    ("traffic", 3.0),
    ("unpacking", 1.15),
    ("grouping", 1.4),
    ("variety", 0.7),
    ("piece", 2.5e-4),
    ("launch", 1e-4),
    ("launch_experts", 4e-4),
    ("step", 2e-4),
    ("sequence", 1e-5),
    ("request", 1e-3),
    ("prompt_token", 2e-6),
    ("delivery", 3e-3),
];
/// What it costs to move a constant by a factor of e from its prior, as a mean error.
const PULL: f64 = 0.005;
/// Of each token, the throughput and the first token, which differs the most between clients.
const WEIGHTS: [f64; 3] = [1.0, 0.7, 0.5];

#[derive(Deserialize)]
struct Case {
    id: String,
    source_group: String,
    gpu: String,
    prompt_tokens: u64,
    new_tokens: u64,
    users: u64,
    requests: u64,
    per_token: Option<f64>,
    tokens_per_s: Option<f64>,
    first_token: Option<f64>,
}

#[derive(Deserialize)]
struct Engine {
    started: Started,
    kv_cache_tokens: u64,
}

fn read<T: DeserializeOwned>(path: &str) -> Result<T> {
    serde_json::from_str(&fs::read_to_string(path)?).with_context(|| format!("{path} cannot be read"))
}

/// Each token's time, the throughput, and the first token's time.
fn estimate(constants: &Constants, (case, engine): &(Case, Engine)) -> Result<[f64; 3]> {
    let model = Model::under_load(constants, vramscope_gpus::find(&case.gpu)?);
    let lengths =
        Lengths { prompt_tokens: case.prompt_tokens, new_tokens: case.new_tokens, prefix_tokens: 0 };
    let benchmark = Benchmark { lengths, users: Some(case.users), requests: case.requests, rate: None };
    let mut scheduler = scheduler::InOrder::new(&engine.started, engine.kv_cache_tokens);
    let load = Server { model: &model, engine: &engine.started }.run(&benchmark, &mut scheduler)?;
    let load = load.with_context(|| format!("{} did not end", case.id))?;
    Ok([load.per_token.seconds, load.tokens_per_s, load.first_token.seconds])
}

fn fit(cases: &[&(Case, Engine)]) -> Result<Constants> {
    let mut constants: Value = read(CONSTANTS)?;
    PRIORS.into_iter().for_each(|(name, prior)| constants["serving"][name] = prior.into());
    let free = PRIORS.map(|(name, _)| format!("/serving/{name}"));
    descent::descend(&mut constants, &free, &[("/variety", 1.0), ("/reading", 1.0)], |values| {
        let constants = serde_json::from_value(values.clone())?;
        let moved = |(name, prior): (&str, f64)| {
            (values["serving"][name].as_f64().unwrap_or(0.0) / prior).ln().powi(2)
        };
        let mut loss = PULL * PRIORS.map(moved).iter().sum::<f64>();
        for each @ (case, _) in cases {
            let published = [case.per_token, case.tokens_per_s, case.first_token];
            for ((ours, theirs), weight) in
                estimate(&constants, each)?.into_iter().zip(published).zip(WEIGHTS)
            {
                loss += theirs.map_or(0.0, |theirs| weight * (ours / theirs).ln().abs() / cases.len() as f64);
            }
        }
        Ok(loss)
    })?;
    Ok(serde_json::from_value(constants)?)
}

fn main() -> Result<()> {
    let mut engines: BTreeMap<String, Engine> = read(&format!("{FOLDER}/engines.json"))?;
    let cases: Vec<Case> = read(&format!("{FOLDER}/speeds.json"))?;
    let cases = Vec::from_iter(
        cases
            .into_iter()
            .filter_map(|case| Some((engines.remove(&case.id)?, case)))
            .map(|(engine, case)| (case, engine)),
    );
    let sources = BTreeSet::from_iter(cases.iter().map(|(case, _)| Some(&case.source_group)).chain([None]));
    let without = |source: Option<&String>| {
        fit(&Vec::from_iter(cases.iter().filter(|(case, _)| Some(&case.source_group) != source)))
    };
    let fits: Result<BTreeMap<_, _>> = thread::scope(|scope| {
        let threads =
            Vec::from_iter(sources.iter().map(|source| (*source, scope.spawn(|| without(*source)))));
        threads
            .into_iter()
            .map(|(source, fit)| Ok((source, fit.join().expect("a fit does not panic")?)))
            .collect()
    });
    let (fits, mut factors) = (fits?, BTreeMap::new());
    for each @ (case, _) in &cases {
        let (fitted, blind) =
            (estimate(&fits[&None], each)?, estimate(&fits[&Some(&case.source_group)], each)?);
        let [per_token, tokens_per_s, first_token] =
            [0, 1, 2].map(|index| (1e3 * blind[index] / fitted[index]).round() / 1e3);
        factors.insert(
            &case.id,
            json!({"per_token": per_token, "tokens_per_s": tokens_per_s, "first_token": first_token}),
        );
        let off = |ours: f64, theirs: Option<f64>| {
            theirs.map_or("     ".into(), |it| format!("{:+4.0}%", 100.0 * (ours / it - 1.0)))
        };
        let published = [case.per_token, case.tokens_per_s, case.first_token];
        let errors =
            [fitted, blind].map(|all| [0, 1, 2].map(|index| off(all[index], published[index])).join(" "));
        println!("{}, left out {}  {}", errors[0], errors[1], case.id);
    }
    fs::write(format!("{FOLDER}/left_out.json"), serde_json::to_string_pretty(&factors)? + "\n")?;
    Ok(fs::write(CONSTANTS, serde_json::to_string_pretty(&fits[&None])? + "\n")?)
}
