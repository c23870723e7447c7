//! Reads the published tables. `SOURCES.md` beside each gives its origin, licence and units.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};
use serde::Deserialize;
use vramscope_cost::Collective;
use vramscope_gpus::{CARDS, Card};
use vramscope_protocol::work::{Attention, Backend, Convolution, Matmul, Pattern, Precision, Traffic, Work};

/// NeuSight's times include the launch, so only those that are long beside it are used, less this much.
const NEUSIGHT_LAUNCH_US: f64 = 10.0;
const NEUSIGHT_LEAST_US: f64 = 100.0;

pub struct Sample {
    pub card: &'static Card,
    pub timed: Timed,
    pub seconds: f64,
}

pub enum Timed {
    Kernels(Vec<Work>),
    Collective(Collective, u64, u64),
}

fn card(name: &str) -> &'static Card {
    let id = match name {
        "a100-sxm-80gb" => "a100-80gb",
        "a100-pcie-40gb" => "a100-40gb-pcie",
        "a100-pcie-80gb" => "a100-80gb-pcie",
        "h100-sxm" => "h100",
        "v100-pcie" => "v100-32gb-pcie",
        id => id,
    };
    CARDS.iter().find(|card| card.id == id).unwrap_or_else(|| panic!("there is no card {id}"))
}

fn sample(name: &str, work: Work, microseconds: f64) -> Sample {
    Sample { card: card(name), timed: Timed::Kernels(vec![work]), seconds: microseconds / 1e6 }
}

fn product([batch, m, n, k]: [u64; 4], precision: Precision) -> Work {
    Work::Matmul(Matmul { batch, m, n, k, precision, ..Matmul::default() })
}

fn traffic(pattern: Pattern, elements: u64, bytes_each: u64) -> Work {
    Work::Traffic(Traffic { pattern, bytes: elements * bytes_each, elements, ..Traffic::default() })
}

fn attention(backend: Backend, [batch, heads, kv_heads, queries, keys, head_size]: [u64; 6]) -> Attention {
    let causal = Attention { backend, is_causal: true, ..Attention::default() };
    Attention { batch, heads, kv_heads, queries, keys, head_size, value_size: head_size, ..causal }
}

struct Row(BTreeMap<String, String>);

impl Row {
    fn text(&self, column: &str) -> &str {
        self.0.get(column).unwrap_or_else(|| panic!("there is no column {column}"))
    }

    /// An empty cell is 0.
    fn number(&self, column: &str) -> f64 {
        self.text(column).parse().unwrap_or(0.0)
    }

    fn sizes<const N: usize>(&self, columns: [&str; N]) -> [u64; N] {
        columns.map(|column| if column == "1" { 1 } else { self.number(column) as u64 })
    }

    /// aiconfigurator has a column for each card.
    fn on_each_card(&self, work: Work) -> Vec<Sample> {
        let of_card = |(column, time): (&String, &String)| {
            Some(sample(column.strip_suffix("_us")?, work, time.parse().ok()?))
        };
        self.0.iter().filter_map(of_card).collect()
    }

    /// A forward pass in float32. Each side names the columns of its size, filter, stride and padding.
    fn convolution(&self, sides: [[&str; 4]; 2]) -> Option<Convolution> {
        let [batch, input_channels, output_channels] = self.sizes(["batch", "c_in", "c_out"]);
        let (mut input_pixels, mut output_pixels, mut taps) = (batch, batch, 1);
        for [size, filter, stride, padding] in sides.map(|columns| self.sizes(columns)) {
            input_pixels *= size;
            output_pixels *= (size + 2 * padding).checked_sub(filter)? / stride + 1;
            taps *= filter;
        }
        Some(Convolution {
            precision: Precision::Float32,
            input_pixels,
            output_pixels,
            input_channels,
            output_channels,
            groups: 1,
            taps,
            is_channels_last: false,
            finds_output: true,
            finds_input: false,
            finds_weight: false,
        })
    }

    fn neusight(&self, column: &str, work: Work) -> Option<Sample> {
        let time = self.number(column);
        (time > NEUSIGHT_LEAST_US).then(|| sample(self.text("card"), work, time - NEUSIGHT_LAUNCH_US))
    }
}

pub struct Tables<'a>(pub &'a Path);

impl Tables<'_> {
    fn read<I: IntoIterator<Item = Sample>>(
        &self,
        file: &str,
        each: impl Fn(&Row) -> I,
    ) -> Result<Vec<Sample>> {
        let mut reader =
            csv::Reader::from_path(self.0.join(file)).with_context(|| format!("cannot read {file}"))?;
        let rows: Vec<_> = reader.deserialize().collect::<Result<_, _>>()?;
        Ok(rows.into_iter().flat_map(|row| each(&Row(row))).collect())
    }

    pub fn contiguous(&self) -> Result<Vec<Sample>> {
        let mut samples = self.read("neusight/elementwise_fp32.csv", |row| {
            let tensors = [("add", 3), ("mulu", 2)].into_iter().find(|(op, _)| *op == row.text("op"))?.1;
            row.neusight(
                "us",
                traffic(Pattern::Contiguous, row.sizes(["rows", "cols"]).iter().product(), 4 * tensors),
            )
        })?;
        samples.extend(self.read("vidur/layer_ops_fp16.csv", |row| {
            let elements = row.sizes(["num_tokens", "n_embd"]).iter().product();
            let work = traffic(Pattern::Contiguous, elements, 6);
            (row.text("card") == "a40" && elements > 16 << 20)
                .then(|| sample("a40", work, row.number("add_us")))
        })?);
        samples.extend(self.operators(&[("tanh", Pattern::Contiguous), ("gelu", Pattern::Contiguous)])?);
        Ok(samples)
    }

    pub fn patterns(&self) -> Result<Vec<Sample>> {
        self.operators(&[
            ("truediv", Pattern::Strided),
            ("contiguous", Pattern::Strided),
            ("softmax", Pattern::Softmax),
            ("ln_1", Pattern::Normalization),
            ("layer_norm", Pattern::Normalization),
        ])
    }

    /// Those of a model's operators whose names end so. Each reads one float32 tensor and writes another.
    fn operators(&self, endings: &[(&str, Pattern)]) -> Result<Vec<Sample>> {
        self.read("neusight/per_op_in_models_fp32.csv", |row| {
            let &(_, pattern) = endings.iter().find(|(name, _)| row.text("node").ends_with(name))?;
            let sizes = row.text("output").trim_matches(['(', ')']).split(',');
            row.neusight(
                "fw_us",
                traffic(pattern, sizes.filter_map(|size| size.parse::<u64>().ok()).product(), 8),
            )
        })
    }

    /// The sizes that the layers of models have.
    fn layers(&self, file: &str, precision: Precision) -> Result<Vec<Sample>> {
        self.read(file, |row| {
            let sizes @ [_, _, n, k] = row.sizes(["1", "m", "n", "k"]);
            if n.min(k) >= 512 { row.on_each_card(product(sizes, precision)) } else { Vec::new() }
        })
    }

    pub fn half_products(&self) -> Result<Vec<Sample>> {
        let mut samples = self.layers("aiconfigurator/gemm_bf16.csv", Precision::Half)?;
        samples = samples.into_iter().step_by(11).collect();
        samples.extend(self.read("vidur/layer_ops_fp16.csv", |row| {
            let work = product(row.sizes(["1", "num_tokens", "n_embd", "n_expanded_embd"]), Precision::Half);
            (row.text("card") == "a40").then(|| sample("a40", work, row.number("mlp_down_proj_us")))
        })?);
        samples.extend(self.read("deepbench/v100_gemm.csv", |row| {
            let work = product(row.sizes(["1", "m", "n", "k"]), Precision::Half);
            let is_wanted = row.text("dtype") == "fp16" && row.number("ms") > 0.3;
            is_wanted.then(|| sample("v100-16gb", work, 1e3 * row.number("ms")))
        })?);
        Ok(samples)
    }

    pub fn byte_products(&self) -> Result<Vec<Sample>> {
        self.layers("aiconfigurator/gemm_fp8.csv", Precision::Byte)
    }

    /// The `test` rows have the shapes of real models.
    pub fn float32_products(&self) -> Result<Vec<Sample>> {
        let read = |file, batch| {
            self.read(file, |row| {
                let work = product(row.sizes([batch, "m", "n", "k"]), Precision::Float32);
                row.neusight("us", work).filter(|_| row.text("split") == "test")
            })
        };
        let mut samples = read("neusight/linear_fp32.csv", "1")?;
        samples.extend(read("neusight/bmm_fp32.csv", "batch")?);
        Ok(samples)
    }

    pub fn served_attention(&self) -> Result<Vec<Sample>> {
        let read = |file, queries, keys| {
            self.read(file, |row| {
                let sizes =
                    row.sizes(["batch_size", "num_heads", "num_key_value_heads", queries, keys, "head_dim"]);
                let work = Work::Attention(attention(Backend::Fastest, sizes));
                if sizes[4] >= 128 && sizes[5] <= 128 { row.on_each_card(work) } else { Vec::new() }
            })
        };
        let mut samples = read("aiconfigurator/attention_prefill_bf16.csv", "seq", "seq")?;
        samples.extend(read("aiconfigurator/attention_decode_bf16.csv", "1", "past_len")?);
        Ok(samples.into_iter().step_by(3).collect())
    }

    pub fn pytorch_attention(&self) -> Result<Vec<Sample>> {
        const SIZES: [&str; 5] = ["batch_size", "num_q_heads", "num_kv_heads", "q_seqlen", "kv_seqlen"];
        let both_ways = |card: &str, forward: Attention, milliseconds: [f64; 2]| {
            let works = [forward, Attention { is_backward: true, ..forward }].map(Work::Attention);
            Vec::from_iter(
                works.into_iter().zip(milliseconds).map(|(work, time)| sample(card, work, 1e3 * time)),
            )
        };
        let of_row = |row: &Row, backend, head: &str| {
            let [batch, heads, kv_heads, queries, keys] = row.sizes(SIZES);
            attention(backend, [batch, heads, kv_heads, queries, keys, row.number(head) as u64])
        };
        let mut samples = self.read("cudnn-frontend/sdpa_b200_bf16.csv", |row| {
            let backend = match row.text("backend") {
                // Shorter ones show the launch, which the clock adds itself.
                _ if row.number("q_seqlen") < 4096.0 => return Vec::new(),
                "pyt_cudnn" => Backend::Cudnn,
                "pyt_flash_attention" => Backend::Flash,
                _ => return Vec::new(),
            };
            both_ways(
                "b200",
                of_row(row, backend, "head_dim"),
                ["forward_time", "backward_time"].map(|it| row.number(it)),
            )
        })?;
        samples.extend(self.read("cudnn-frontend/sdpa_h200_cudnn.csv", |row| {
            if row.text("data_type") != "bfloat16" || row.text("deterministic_bwd") == "True" {
                return Vec::new();
            }
            let work = Attention {
                is_causal: row.text("attn_mask") != "no_mask",
                window: row.text("sliding_window_size").parse().ok(),
                ..of_row(row, Backend::Cudnn, "head_dim_qk")
            };
            both_ways("h200", work, ["fwd_time_ms", "bwd_time_ms"].map(|column| row.number(column)))
        })?);
        samples.extend(self.read("cudnn-frontend/sdpa_hopper_tflops.csv", |row| {
            let sizes =
                row.sizes(["Batch", "Heads", "Heads", "Sequence length", "Sequence length", "Head dim"]);
            let work =
                Attention { is_causal: row.text("Causal") == "True", ..attention(Backend::Flash, sizes) };
            let products = (work.batch * work.heads * work.queries * work.keys * work.head_size) as f64;
            let gigaflop = products / 1e9 * if work.is_causal { 2.0 } else { 4.0 };
            let [forward, backward] =
                ["FWD", "BWD"].map(|way| row.number(&format!("Pytorch {way} (TFLOPs/s)")));
            both_ways("h200", work, [gigaflop / forward, 2.5 * gigaflop / backward])
        })?);
        Ok(samples)
    }

    pub fn float32_convolutions(&self) -> Result<Vec<Sample>> {
        let mut samples = self.read("neusight/conv2d_fp32.csv", |row| {
            let side = ["size", "kernel", "stride", "pad"];
            row.neusight("us", Work::Convolution(row.convolution([side, side])?))
        })?;
        samples.extend(self.read("deepbench/v100_conv.csv", |row| {
            let sides = [["w", "kw", "stride_w", "pad_w"], ["h", "kh", "stride_h", "pad_h"]];
            let gradient = |(column, finds_input): (&str, bool)| {
                let work = Convolution {
                    finds_output: false,
                    finds_input,
                    finds_weight: !finds_input,
                    ..row.convolution(sides)?
                };
                let is_wanted = row.text("dtype") == "fp32" && row.number(column) > 0.0;
                is_wanted.then(|| sample("v100-16gb", Work::Convolution(work), 1e3 * row.number(column)))
            };
            [("dgrad_ms", true), ("wgrad_ms", false)].map(gradient).into_iter().flatten()
        })?);
        Ok(samples)
    }

    pub fn nvlink(&self) -> Result<Vec<Sample>> {
        self.read("aiconfigurator/nccl.csv", |row| {
            let kind = match row.text("op") {
                "all_reduce" => Collective::AllReduce,
                "alltoall" => Collective::AllToAll,
                _ => Collective::Ring,
            };
            let ([ranks, bytes], card) = (row.sizes(["ranks", "bytes"]), card(row.text("card")));
            let (timed, seconds) = (Timed::Collective(kind, ranks, bytes), row.number("us") / 1e6);
            // Between these sizes NCCL changes its protocol, and the rate of large messages matters most.
            (card.nvlink && !(1 << 16..1 << 26).contains(&bytes)).then_some(Sample { card, timed, seconds })
        })
    }
}

/// What `trace_timm.py` and `trace_readings.py` printed for these groups.
pub fn traced(traces: &Path, groups: &[&str]) -> Result<Vec<Sample>> {
    #[derive(Deserialize)]
    struct Trace {
        group: String,
        card: String,
        seconds: f64,
        works: Vec<Work>,
    }
    let all: Vec<Trace> =
        fs::read_to_string(traces)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let wanted = all.into_iter().filter(|trace| groups.contains(&trace.group.as_str()));
    Ok(wanted
        .map(|it| Sample { card: card(&it.card), timed: Timed::Kernels(it.works), seconds: it.seconds })
        .collect())
}
