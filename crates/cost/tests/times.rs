use proptest::{prelude::*, test_runner::RngSeed};
use vramscope_cost::{Collective, Constants, Model};
use vramscope_gpus::{CARDS, Card, Rates, find};
use vramscope_protocol::work::{Attention, Backend, Convolution, Matmul, Pattern, Precision, Traffic, Work};

const PRECISIONS: [Precision; 7] = [
    Precision::Float64,
    Precision::Float32,
    Precision::Tf32,
    Precision::Half,
    Precision::Bfloat16,
    Precision::Byte,
    Precision::Int8,
];

fn product(m: u64, n: u64, k: u64, precision: Precision) -> Work {
    Work::Matmul(Matmul { batch: 1, m, n, k, precision, ..Matmul::default() })
}

fn teraflops(card: &Card, precision: Precision) -> f64 {
    rate_of(&Model::of(card), precision)
}

fn rate_of(model: &Model, precision: Precision) -> f64 {
    2.0 * 16384_f64.powi(3) / model.time(&product(16384, 16384, 16384, precision)).seconds / 1e12
}

fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{found} is not {expected}");
}

/// One of each kind, all of which grow with `size`.
fn works(size: u64, width: u64, precision: Precision) -> [Work; 4] {
    let attention = Attention {
        backend: Backend::Cudnn,
        precision,
        batch: 1,
        heads: 8,
        kv_heads: 2,
        queries: width,
        keys: size + width,
        head_size: 64,
        value_size: 64,
        is_causal: true,
        ..Attention::default()
    };
    let convolution = Convolution {
        precision,
        input_pixels: size,
        output_pixels: size,
        input_channels: width,
        output_channels: width,
        groups: 1,
        taps: 9,
        is_channels_last: false,
        finds_output: false,
        finds_input: true,
        finds_weight: true,
    };
    let traffic = Traffic {
        pattern: Pattern::Strided,
        bytes: 4 * size * width,
        elements: size * width,
        ..Traffic::default()
    };
    let matmul = product(size, width, width, precision);
    [matmul, Work::Attention(attention), Work::Convolution(convolution), Work::Traffic(traffic)]
}

#[test]
fn large_products_reach_the_rates_in_the_tables() {
    for (id, published) in [("a100-80gb", 242.0), ("h100", 753.0), ("b200", 1497.0), ("l40s", 192.0)] {
        let in_bursts = Model::with(Constants::fitted(), find(id).unwrap());
        assert_near(rate_of(&in_bursts, Precision::Half), published, 0.08);
    }
    assert_near(teraflops(find("l4").unwrap(), Precision::Float32), 0.29 * 30.3, 0.08);
}

#[test]
fn a_steady_load_and_a_power_limit_each_slow_a_card() {
    let card = find("h100").unwrap();
    let held_to =
        |watts| teraflops(&Card { power_limit_watts: Some(watts), ..card.clone() }, Precision::Half);
    assert_near(teraflops(card, Precision::Half), 625.0, 0.01);
    assert_eq!(held_to(900.0), teraflops(card, Precision::Half));
    assert_near(held_to(500.0), 528.0, 0.01);
}

#[test]
fn each_pass_of_a_convolution_has_its_own_time() {
    let Work::Convolution(both) = works(16 * 56 * 56, 320, Precision::Tf32)[2] else { unreachable!() };
    let both = Convolution { is_channels_last: true, ..both };
    let model = Model::of(find("h100").unwrap());
    let seconds = |convolution| model.time(&Work::Convolution(convolution)).seconds;
    let [input, weight] =
        [Convolution { finds_weight: false, ..both }, Convolution { finds_input: false, ..both }]
            .map(seconds);
    // As in validation/readings.
    assert_near(input, 287e-6, 0.15);
    assert_near(weight, 724e-6, 0.15);
    assert_near(seconds(both), input + weight, 1e-9);
}

#[test]
fn int8_has_a_rate_of_its_own() {
    let over_fp8 = |id| {
        let [int8, fp8] = [Precision::Int8, Precision::Byte].map(|it| teraflops(find(id).unwrap(), it));
        int8 / fp8
    };
    assert_near(over_fp8("h100"), 1.0, 0.0);
    assert_near(over_fp8("rtx-4090"), 2.0, 0.05);
    assert!(over_fp8("b300") < 0.05);
}

#[test]
fn bfloat16_has_tensor_cores_only_from_ampere_on() {
    let (v100, a100) = (find("v100").unwrap(), find("a100-80gb").unwrap());
    assert_near(teraflops(v100, Precision::Bfloat16), 9.6, 0.1);
    assert_eq!(teraflops(a100, Precision::Bfloat16), teraflops(a100, Precision::Half));
}

#[test]
fn fp4_has_twice_the_rate_of_fp8() {
    let b200 = find("b200").unwrap();
    assert_near(teraflops(b200, Precision::Fp4), 2.0 * teraflops(b200, Precision::Byte), 0.05);
}

#[test]
fn a_card_with_no_table_is_scaled_and_gets_a_wider_range() {
    let a100 = find("a100-80gb").unwrap();
    let half = Card { name: "Half an A100".into(), multiprocessors: 54, ..a100.clone() };
    assert_near(teraflops(&half, Precision::Half), teraflops(a100, Precision::Half) / 2.0, 0.02);
    let [listed, scaled] = [a100, &half].map(|card| Model::of(card).time(&product(8, 8, 8, Precision::Half)));
    assert!(Model::of(&half).is_scaled() && scaled.spread.high > listed.spread.high);
}

#[test]
fn measured_rates_take_the_place_of_the_datasheet() {
    let rates = Rates {
        float32_tflops: 10.0,
        half_tflops: 55.0,
        bfloat16_tflops: None,
        memory_gb_per_s: 250.0,
        host_gb_per_s: 12.0,
    };
    let card = Card { rates: Some(rates), ..find("l4").unwrap().clone() };
    assert_near(teraflops(&card, Precision::Half), 55.0, 0.02);
    assert!(!Model::of(&card).is_scaled());
}

#[test]
fn a_collective_is_slower_without_nvlink_and_between_machines() {
    let time = |id, ranks| {
        let model = Model::of(find(id).unwrap());
        model.collective(Collective::AllReduce, model.consecutive(ranks), 512 << 20)
    };
    // Two rows of aiconfigurator's table.
    assert_near(time("a100-80gb", 8).seconds, 4226e-6, 0.2);
    assert_near(time("l40s", 2).seconds, 26700e-6, 0.1);
    assert!(time("a100-80gb", 16).seconds > 1.2 * time("a100-80gb", 8).seconds);
    assert!(time("a100-80gb", 16).spread.high > 2.0 * time("a100-80gb", 8).spread.high);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::with_cases(64) })]

    #[test]
    fn on_every_card_more_work_takes_longer(size in 0..1_u64 << 24, width in 1..1_u64 << 13, precision in 0..PRECISIONS.len()) {
        for model in CARDS.iter().map(Model::of) {
            let [less, more] = [size, 2 * size + 2].map(|size| works(size, width, PRECISIONS[precision]));
            for (less, more) in less.iter().zip(&more) {
                let [before, after] = [less, more].map(|work| model.time(work).seconds);
                prop_assert!(0.0 < before && before <= after && after.is_finite(), "{less:?}: {before}, {after}");
            }
        }
    }
}
