//! A server's speed, with a scheduler that stands in for vLLM's.

#[path = "../examples/serving/scheduler.rs"]
mod scheduler;

use vramscope_cost::{
    Model,
    serving::{Benchmark, Server},
};
use vramscope_protocol::{
    serving::{Heads, Lengths, Products, Stage, Started},
    work::{Attention, Backend, Matmul},
};
use vramscope_report::Load;

const BANDWIDTH: f64 = 3.35e12;

/// About Llama 3.1 8B, with each layer's weights in one product.
fn llama() -> Started {
    let each = Matmul { batch: 1, n: 53_248, k: 4096, ..Matmul::default() };
    let sizes = Attention { heads: 32, kv_heads: 8, head_size: 128, value_size: 128, ..Attention::default() };
    let heads = Attention { backend: Backend::Fastest, is_causal: true, ..sizes };
    let stage = Stage {
        layers: 32,
        width: 4096,
        products: vec![Products { count: 32, each, picked: None }],
        attention: vec![Heads { count: 32, for_prompts: heads, for_decoding: heads, chunk: None }],
        head: Some(Matmul { n: 128_256, ..each }),
        ..Stage::default()
    };
    Started {
        length: 1 << 17,
        max_sequences: 256,
        max_batched_tokens: 8192,
        steps_in_flight: 2,
        piecewise_graphs_up_to: 512,
        full_graphs_up_to: 512,
        tensor_parallel: 1,
        stages: vec![stage],
    }
}

fn changed(change: impl Fn(&mut Stage)) -> Started {
    let mut engine = llama();
    change(&mut engine.stages[0]);
    engine
}

fn users(users: u64, prompt_tokens: u64) -> Benchmark {
    let lengths = Lengths { prompt_tokens, new_tokens: 100, prefix_tokens: 0 };
    Benchmark { lengths, users: Some(users), requests: 3 * users, rate: None }
}

fn run(engine: &Started, benchmark: Benchmark) -> Load {
    let model = Model::of(vramscope_gpus::find("h100").unwrap());
    let mut scheduler = scheduler::InOrder::new(engine, 400_000);
    Server { model: &model, engine }.run(&benchmark, &mut scheduler).unwrap().unwrap()
}

#[test]
fn one_user_waits_for_the_weights_and_the_rate_follows_from_the_times() {
    let load = run(&llama(), users(1, 100));
    assert!((1.1..1.5).contains(&(load.per_token.seconds / (15e9 / BANDWIDTH))), "{load:?}");
    let request = load.first_token.seconds + 99.0 * load.per_token.seconds;
    assert!((load.tokens_per_s * request / 100.0 - 1.0).abs() < 1e-6, "{load:?}");
}

#[test]
fn a_burst_queues_for_its_first_tokens() {
    let [alone, burst] =
        [1, 32].map(|count| run(&llama(), Benchmark { requests: count, ..users(count, 8192) }));
    let waits = |time: f64| time / alone.first_token.seconds;
    assert!((14.0..18.0).contains(&waits(burst.first_token.seconds)), "{burst:?}");
    assert!((28.0..34.0).contains(&waits(burst.first_token_p99.unwrap().seconds)), "{burst:?}");
}

#[test]
fn a_stream_is_served_at_its_rate_until_the_server_is_full() {
    let at =
        |rate| run(&llama(), Benchmark { users: None, requests: 300, rate: Some(rate), ..users(1, 2000) });
    let (light, heavy) = (at(2.0), at(200.0));
    assert!((light.tokens_per_s / 200.0 - 1.0).abs() < 0.02 && light.users < 12, "{light:?}");
    assert!(heavy.tokens_per_s < 3000.0 && heavy.first_token.seconds > 20.0 * light.first_token.seconds);
}

#[test]
fn only_the_experts_that_are_picked_are_read() {
    let experts = changed(|stage| {
        stage.products[0].each = Matmul { batch: 64, n: 832, ..stage.products[0].each };
        stage.products[0].picked = Some(1.0 / 16.0);
    });
    let share = |count| {
        run(&experts, users(count, 10)).per_token.seconds / run(&llama(), users(count, 10)).per_token.seconds
    };
    assert!(share(1) < 0.4 && share(128) > 0.8, "{} and {}", share(1), share(128));
}

#[test]
fn a_window_or_a_chunk_bounds_the_keys_that_are_read() {
    let time = |engine: &Started, prompt| run(engine, users(1, prompt)).per_token.seconds;
    let windowed = changed(|stage| stage.attention[0].for_decoding.window = Some(1000));
    let chunked = changed(|stage| stage.attention[0].chunk = Some(1000));
    assert!(time(&llama(), 100_000) > 1.5 * time(&llama(), 1000));
    assert!(time(&windowed, 100_000) < 1.01 * time(&llama(), 1000));
    assert!(time(&chunked, 100_000) < time(&windowed, 100_000));
}

#[test]
fn the_stages_of_a_pipeline_work_at_once() {
    let two = |steps_in_flight| Started {
        stages: [llama().stages, llama().stages].concat(),
        steps_in_flight,
        ..llama()
    };
    let [in_turn, at_once] = [1, 2].map(|steps| run(&two(steps), users(32, 8192)).tokens_per_s);
    assert!(at_once > 1.5 * in_turn, "{at_once} and {in_turn}");
}
