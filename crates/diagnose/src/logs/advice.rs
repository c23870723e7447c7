//! Advice for an error in a log, from who reported it and what the program was doing, and how to check a fix.

use vramscope_report::{Activity, Bytes, Cause, Oom};

use super::wordings;

#[derive(Clone, Copy, PartialEq)]
pub enum Platform {
    Cuda,
    /// CUDA, where the allocator has no expandable segments.
    Windows,
    Amd,
    Intel,
    Mac,
}

impl Platform {
    pub fn of(oom: &Oom) -> Self {
        match oom.reported_by.as_deref().and_then(|id| id.split('_').next()) {
            Some("hip") => Self::Amd,
            Some("xpu") => Self::Intel,
            Some("mps") => Self::Mac,
            Some(_) if oom.file.as_ref().is_some_and(|file| file.contains('\\')) => Self::Windows,
            _ => Self::Cuda,
        }
    }

    /// The advice for fragmentation; `None` where CUDA's usual setting removes it.
    pub fn against_fragmentation(self) -> Option<&'static str> {
        match self {
            Self::Cuda => None,
            Self::Amd => Some("Set PYTORCH_HIP_ALLOC_CONF=expandable_segments:True."),
            Self::Windows => {
                Some("Windows has no expandable segments: pad inputs to fewer sizes, or use WSL 2.")
            }
            Self::Intel | Self::Mac => Some("Pad inputs to fewer sizes, and empty the cache between stages."),
        }
    }

    /// The tool that lists the processes on the card.
    pub fn monitor(self) -> &'static str {
        match self {
            Self::Cuda => "`vramscope watch`",
            Self::Windows => "`nvidia-smi`",
            Self::Amd => "`rocm-smi --showpids`",
            Self::Intel => "`xpu-smi ps`",
            Self::Mac => "Activity Monitor",
        }
    }
}

/// Why it failed and what to do, if that does not follow from the allocator's figures.
pub fn for_wording(oom: &Oom) -> Option<String> {
    let wording = wordings::of(oom)?;
    let figures = match (oom.cause, oom.free, oom.limit) {
        (Cause::KvCache, Some(free), _) => format!("Only {free} was left for the KV cache. "),
        (Cause::SharedMemory, _, Some(limit)) => {
            format!("A kernel may have {limit} of shared memory on this card. ")
        }
        (Cause::OtherProcesses, Some(free), _) if wording.cause.is_some() => {
            format!("{} of the card was held before it started. ", oom.capacity?.saturating_sub(free))
        }
        (Cause::Limit, _, Some(limit)) if Platform::of(oom) == Platform::Mac => return on_a_mac(oom, limit),
        (Cause::Growth, ..) if oom.during == Some(Activity::Evaluation) => {
            return Some("That is growth.".into());
        }
        _ => String::new(),
    };
    Some(figures + wording.advice.as_ref()?)
}

fn on_a_mac(oom: &Oom, limit: Bytes) -> Option<String> {
    let other = oom.process?.saturating_sub(oom.allocated?);
    Some(format!(
        "Metal held another {other} for the process, and PyTorch allows {limit} of the Mac's memory in all. Make \
         the work smaller, use float16, or call torch.mps.empty_cache() between stages. \
         PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 lifts the limit, but the Mac will swap, and may freeze."
    ))
}

/// The fix for the part of the work that ran out.
pub fn for_activity(oom: &Oom) -> Option<&'static str> {
    let is_caused_by_work = matches!(
        oom.cause,
        Cause::Full
            | Cause::Growth
            | Cause::Fragmentation
            | Cause::RequestTooLarge
            | Cause::Limit
            | Cause::Unknown
    );
    Some(match oom.during.filter(|during| is_caused_by_work || *during == Activity::GraphCapture)? {
        Activity::Loss => {
            "It was computing the loss, whose logits take batch × length × vocabulary × 4 bytes, several times over. \
             Use a fused or chunked loss, such as Liger's, or a smaller batch with gradient accumulation."
        }
        Activity::Attention => {
            "It was computing attention, whose scores grow with the square of the length. Use SDPA or \
             FlashAttention, in 16 bits and with no dense mask, or a shorter input."
        }
        // A fused kernel asks only for its output, which is as large as the queries.
        Activity::Sdpa
            if oom.requested.zip(oom.capacity).is_some_and(|(asked, card)| asked.share_of(card) > 0.1) =>
        {
            "It was in SDPA, and so large a request most likely means the math backend, which stores every score. \
             SDPA falls back on that in bfloat16 on cards before Ampere, and with some masks and grouped heads. Use \
             float16 on such a card. To see PyTorch's reason, leave MATH out of torch.nn.attention.sdpa_kernel."
        }
        Activity::Sdpa => "It was in SDPA. Use a smaller batch or a shorter input.",
        Activity::Unpacking => {
            "It was unpacking quantized weights to 16 bits, so the batch has no part in it. Run the checkpoint with \
             an engine that keeps them packed, such as vLLM, or use a format that this library has kernels for."
        }
        Activity::Optimizer => {
            "It was in the optimizer's step. Adam's state is twice the size of the weights, so a smaller batch will \
             not help. Use fused=True, an 8-bit optimizer or LoRA, or shard the state with FSDP or ZeRO."
        }
        Activity::Checkpoint => {
            "It was loading a checkpoint, which goes onto the card that it was saved from, beside the model. Pass \
             map_location=\"cpu\" to torch.load."
        }
        Activity::Weights => {
            "It was putting the weights on the card, so the batch has no part in it. Load them in 16 bits or \
             quantized, or spread them over more cards."
        }
        Activity::GraphCapture => {
            "vLLM was capturing CUDA graphs, which take memory beside the KV cache that it had sized already. Lower \
             --gpu-memory-utilization or --max-num-seqs, or capture none with --enforce-eager."
        }
        Activity::GraphNetwork => {
            "It was working on a graph, whose memory follows its nodes and edges. If that is one whole graph, there \
             is no batch to shrink: sample its neighbourhoods, as NeighborLoader does, and keep the adjacency sparse."
        }
        Activity::Evaluation => {
            "Evaluation keeps the logits of every batch, and was joining them. Shrink each batch's first, as the \
             Trainer's preprocess_logits_for_metrics does, or move them off the card with eval_accumulation_steps."
        }
    })
}

/// The command that would show whether a change has helped.
pub fn how_to_check(oom: &Oom) -> String {
    let platform = Platform::of(oom);
    let size = oom.capacity.or(oom.limit.filter(|_| platform == Platform::Mac));
    let card =
        size.map_or("--gpu NAME".into(), |size| format!("--capacity {}", size.to_string().replace(' ', "")));
    match (oom.cause, platform) {
        (Cause::SharedMemory, _) => {
            "A dry run does not check this. The limit follows the capability in `vramscope gpus`.".into()
        }
        (Cause::HostMemory, _) => {
            format!("A dry run counts the host's tensors: `vramscope run {card} -- COMMAND`.")
        }
        (Cause::KvCache, _) => {
            format!("To see what starts, with no GPU: `vramscope serve MODEL {card} -- FLAGS`.")
        }
        (Cause::OtherProcesses, Platform::Cuda) => "To see that the card is free: `vramscope watch`.".into(),
        (_, Platform::Cuda) => format!("To try a change with no GPU: `vramscope run {card} -- COMMAND`."),
        _ => format!(
            "On Linux, this tries a change on a virtual NVIDIA card: `vramscope run {card} -- COMMAND`."
        ),
    }
}
