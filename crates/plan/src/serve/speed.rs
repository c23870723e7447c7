//! A server's speed, and what that estimate leaves out.

use vramscope_cost::{Model, serving::loads};
use vramscope_gpus::VirtualGpu;
use vramscope_protocol::worker::Served;
use vramscope_report::{EngineSettings, Speed};

pub fn estimate(served: &Served, settings: &EngineSettings, gpu: VirtualGpu) -> Speed {
    let left_out = [
        (true, "the API server"),
        (true, "vLLM's scheduler"),
        (served.has_unpriced_layers, "the layers that are not plain attention or matrix products"),
        (settings.pipeline_parallel > 1, "what the stages gain by working at once"),
        (settings.speculative, "what speculation gains"),
    ];
    Speed {
        prompt_tokens: served.prompt_tokens,
        new_tokens: served.new_tokens,
        loads: loads(served, settings.max_batched_tokens),
        scaled: Model::of(gpu.card).is_scaled(),
        left_out: left_out.into_iter().filter(|(applies, _)| *applies).map(|(_, what)| what.into()).collect(),
        cost_per_hour: None,
    }
}
