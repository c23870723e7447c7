//! What the user reads of each fact.

use vramscope_protocol::{
    fact::{Fact, Fact::*, OnMiss, Placeholder, Use},
    variables::FLASH_ATTN,
};
use vramscope_report::Bytes;

use crate::facts::is_unbounded;

/// A `match` in which each arm is a format string, and `+ [...]` gives the values of its `{}`.
macro_rules! sentences {
    ($fact:expr; $($pattern:pat $(if $guard:expr)? => $text:literal $(+ [$($argument:expr),*])?,)*) => {
        match $fact {
            $($pattern $(if $guard)? => std::fmt::format(format_args!($text $($(, $argument)*)?)),)*
        }
    };
}

pub fn of(fact: &Fact) -> String {
    sentences! { fact;
        HookMissing { library, version, problem, on_miss } =>
            "vramscope does not know this {library}, {version}, in which {problem}. {}" + [without_hook(*on_miss, library)],
        UntestedVersion { package, version, newest } =>
            "{package} {version} is newer than {newest}, the newest that this vramscope was tested with, so the \
             figures may be off. Look for a newer vramscope.",
        NoKernelsForCard { torch, cuda, card, capability: (major, minor), install } =>
            "torch {torch} for CUDA {cuda} has no kernels for the {card} (compute capability {major}.{minor}), so \
             on a real one it fails at the first operation. Use a build that has them: try {install}.",
        KeptOffline { tracker } => "Nothing was sent to {tracker}: a dry run's values mean nothing.",
        HubCallSkipped { method } => "{method} was skipped: a dry run changes nothing on the Hub.",
        HubRequestStopped { method, path } => "{method} {path} was stopped: a dry run changes nothing on the Hub.",

        NoSourceLines { python } => "Source lines are not known in this build of Python {python}.",
        AllocatorNotHooked { reason } =>
            "The allocator cannot be hooked: {reason}. The peaks come from PyTorch's counters, and are lower \
             bounds unless the block set a new peak for the process.",
        DriverHidesProcess =>
            "The driver does not show what this process holds, as under WSL and in some containers. The CUDA \
             context is an estimate, and what NCCL and extensions took is not counted.",
        NeighboursUnread { error } =>
            "What the run's other processes held on the card could not be read, and is left out: {error}.",
        UncoveredCall { function } => "The virtual GPU does not cover {function}, so the call failed.",
        Mispredicted | RanOutInReplay =>
            "Steps of a generation were replayed and not run, and may have left other blocks than a real run \
             would. Set VRAMSCOPE_SKIP_TOKENS=off to run them all.",
        TimerRead =>
            "The program timed the GPU, itself or through an autotuner such as cuDNN's, and read estimates with no \
             range. An autotuner may choose differently on a real card.",

        ConvolutionWorkspace { bytes: Bytes::ZERO } =>
            "cuDNN's workspaces for these convolutions are estimated to be empty.",
        ConvolutionWorkspace { bytes } =>
            "cuDNN's workspaces for convolutions are estimated, at up to {bytes}, and are part of the peaks. Where \
             one does not fit, PyTorch catches the error and takes a slower engine. They change which blocks are \
             reused, so a real reserved peak can differ by a quarter.",
        CudnnWorkspaces => "cuDNN's workspaces are estimated for attention, and taken as empty for batch normalisation.",
        EmptySolverWorkspaces =>
            "The workspaces of cuSOLVER and cuFFT are taken as empty. Each can be as large as its input.",
        EmptySparseWorkspaces => "cuSPARSE's workspaces are taken as empty.",
        RecurrentScratch =>
            "The scratch space of cuDNN's recurrent networks is an estimate, from their gates and states, and is \
             counted in the peaks.",
        AsyncPool =>
            "With cudaMallocAsync, the driver decides what is reserved. That is estimated, with no fragmentation.",
        BlocksHeldForStreams =>
            "Blocks that another stream used are held until it is done with them, so the reserved peak depends on \
             estimated times.",
        CpuAdamInFloat32 =>
            "DeepSpeed's CPU Adam was taken to run on a processor without AVX-512, so the updated weights reach \
             the card in float32. With AVX-512 or on Arm, the optimizer's step takes less of the card.",

        FlashStub { version, hub_kernel } =>
            "{}, so a stub made the allocations that the source of flash-attn {version} shows. The real run needs \
             the real one, and another release of it may take other scratch space." + [why_stub(*version, hub_kernel)],
        FlashStubScratchTight { version } =>
            "A stub of flash-attn {version} estimated the scratch space of attention, and the card had less than \
             that to spare.",
        WentWithoutFlash { version } =>
            "The program looked for flash-attn {version}, which is not installed, and went on without it. If the \
             real machine has it, set {FLASH_ATTN}={version}.",
        HubLayersNotFetched { repository } =>
            "The Hub's {repository} was not fetched, so the model's own layers ran. They may need more.",
        FlashInferWorkspace { kernel } =>
            "FlashInfer's {kernel} did not run, and the workspace that it allocates is not counted. A real cache \
             is smaller.",
        ServerLacks { package, install } =>
            "{package} is not installed, so vLLM takes other kernels than its production image, and other \
             workspaces. {}." + [install.as_ref().map_or("A newer vLLM comes with it".into(), |it| format!("Install it: {it}"))],

        MathAttention { .. } => "Attention fell back to SDPA's math backend, which stores every score.",
        ReferenceKernel { function, .. } => "transformers ran its plain PyTorch version of {function}.",
        GraphUnused => "It kept activations for a backward pass, and never made one.",

        FloatRead =>
            "The program read floats that no kernel computed, such as a loss. They were placeholders, mostly 1.0.",
        EarlyStopping => "The program has a callback for early stopping, and its floats are placeholders.",
        IntegerRead { .. } =>
            "An integer or a boolean that no kernel computed reached the host. The program got a placeholder.",
        CountRead { operator, .. } =>
            "Values that no kernel computed decided the size of a tensor, in {operator}. Placeholders were used.",
        NativeRead => "Native code read device memory that no kernel computed.",
        PinnedWrite => "A kernel would have written to pinned host memory. Those values were not computed.",
        SharedTensor => "It shares a tensor with another process. What one writes there, the other does not see.",
        UntraceableFloat =>
            "A float that no kernel computed reached code whose source is not at hand, and may decide anything there.",
        FloatUsedElsewhere => "A float that no kernel computed is read here, and may be used on another line.",
        FloatMayDecide => "A float that no kernel computed is read here, and may decide something further on.",
        PlaceholderUsed(value) if !is_unbounded(*value) => "{}. The program got a placeholder." + [used(*value)],
        PlaceholderUsed(value) => "{}, so a real run may need much more or less." + [used(*value)],
        LoopEnded { was_growing: true, .. } => "{LOOP} Each turn held more memory, so a real run may need much more.",
        LoopEnded { had_more_items: true, .. } => "{LOOP} The rest of its items were not run.",
        LoopEnded { .. } => "{LOOP}",
        BroadcastSkipped { rank } =>
            "Rank {rank} did not run, so the objects that it broadcasts were left as they were.",

        LibraryThreadFailed { error } => "A library's thread failed, and any work of its is not counted: {error}.",
        RetriesEnded { times } => "It was ended, having run out at the same point {times} times in a row.",
        TooManyRanks { most } =>
            "It exchanges messages with more ranks than the {most} that can run here. The others may need more; \
             choose one with --rank.",
        NoOptimizer { passes } =>
            "It has no optimizer, so each backward pass after the first {passes} counted as a step.",
        IdleOptimizer => "One of its optimizers had not yet taken a step, so its state is not counted.",
        GrowingOptimizerState => "The optimizer's state grew in each of the last steps, and may go on growing.",
        WeightsWithoutState { share } =>
            "{:.0}% of the weights had no gradient yet, so their optimizer state is not counted." + [100.0 * share],
        RanOutOnEarlyBatch { batch } =>
            "--steps had given it batch {batch} early, as the largest. A run that ends before that may fit.",
        BatchesMayVary { reason } => "Its batches may vary in size, and a later one may need more: {reason}.",
        LastBatchesChanged => "It ended by itself, and --steps had changed its last batches.",
        LoaderFailed { obstacle } => "The loader's {}." + [obstacle.trim_end_matches('.')],
        LookedAhead { only_first, largest: None } =>
            "{} looked through, and no batch has larger tensors than those that were run." + [batches(*only_first)],
        LookedAhead { only_first, largest: Some((number, size)) } =>
            "{} looked through, and the largest batch was run too: number {number}, of {size}." + [batches(*only_first)],

        StaleCache { repository, files, cause } =>
            "The cache gave {} of {repository}, which may be out of date: {cause}." + [files.join(", ")],
        WeightsFromConfig { model, dtype } =>
            "{model} has no weights here, so its checkpoint was taken to be what its config describes, in {dtype}.",
        WeightsNotSpared { file: Some(file) } =>
            "--no-weights does not cover torch.load, which read all of {file} into this machine's RAM.",
        WeightsNotSpared { file: None } =>
            "--no-weights found no checkpoint to leave out. It covers from_pretrained in transformers and \
             diffusers, and downloads from the Hub.",
        RemoteCodeUnused { model_type } =>
            "The model has code of its own, which --trust-remote-code would run. These figures are for the \
             {model_type} code in transformers.",
        TaskGuessed { file, cause } =>
            "The task is a guess: {file}, which marks a sentence-transformers model, could not be fetched \
             ({cause}). Give --task to be sure.",
        NoArchitecture { built } => "The config names no architecture. {built} may be only a part of the model.",
        HeadLeftOut { architecture } =>
            "The head of {architecture} is left out. These figures are for its base model.",
        OtherArchitecture { architecture, built } =>
            "The config's architecture is {architecture}. These figures are for {built}.",
        Float16ForBfloat16 => "A card with no bfloat16 ran in float16, and any mixed precision in fp16.",
        LanguageModelOnly =>
            "A config alone has no processor for images or sound, so only the language model was loaded. With its \
             encoders, the cache is smaller. Give the model's folder or Hub id.",

        InputGuessed { what, guess, cause, advice } =>
            "The {what} are {guess}, since the model's processor cannot be used: {cause}. {advice}.",
        ImagesNotFed { class_name } => "{class_name} also takes images, and gets none. They need more memory.",
        AudioNotFed { class_name, advice } =>
            "{class_name} also takes audio, and gets none. Its encoder would need more memory. {advice}.",
        NoImageToken => "The config names no token for images, so the model may ignore them.",
        TowerResized { made_for, pixels } =>
            "The vision tower was made for {made_for} pixels, and is built here for {pixels}. Its own processor \
             would resize or tile such an image.",
        ImageScaledDown { pixels } => "The image is scaled down to {pixels} pixels for its processor.",
        ClipCut { window, windows: None, .. } => "The clip is cut to {window} s, as the model's processor does.",
        ClipCut { window, windows: Some(windows), is_generating: true } =>
            "The model hears {window} s at a time. `generate` keeps the whole clip on the card and takes its \
             windows in turn, so only the first is run here. {}" + [side_by_side(*windows)],
        ClipCut { window, windows: Some(windows), .. } =>
            "The model hears {window} s at a time, so the clip is cut to that, as its processor does. {}"
            + [side_by_side(*windows)],
        SizeRounded { name, asked, used } => "The pipeline changes `{name}` from {asked} to {used}.",

        Requantized { format } =>
            "The config is of a quantized model. These figures are for {format} weights, made from the model that \
             it was quantized from.",
        ExpertsInFloat32 =>
            "The experts compute in float32: PEFT widens them, and autocast does not reach grouped_mm. --quantize \
             nf4-experts keeps them narrow.",
        ExpertsLeftWhole =>
            "The experts are not linear layers, so bitsandbytes leaves them whole. --quantize nf4-experts and \
             --quantize fp8 take them too.",
        CheckpointUnlisted => "The Hub did not list the checkpoint's files, so its size is from its config alone.",
        CheckpointDiffers { stored, counted, .. } =>
            "The checkpoint's files hold {stored}, and its config describes {counted}, which is what was counted. \
             The files may have another dtype, or other layers quantized.",
        CheckpointPartlyLoaded { loaded, expected, .. } =>
            "transformers loaded {loaded} of a checkpoint of {expected}. It may not take this model in this format.",
        FormatKernelsAbsent { format, largest_matrix, reason } =>
            "The weights are counted from the layout of {format}. Its kernels did not run, so their scratch space \
             is not counted: perhaps {largest_matrix}, which is one unpacked matrix. {reason}",
        Fp8KernelsAbsent =>
            "The FP8 kernels did not run, so their scratch space is not counted. transformers fetches them from \
             the Hub, and needs `pip install kernels` for that.",
        WeightsUnpacked { format, growth, reason } =>
            "transformers unpacks the {format} weights, which adds {growth}: {reason}.",
        WeightsMayUnpack { risk, growth, .. } => "{risk}, which adds {growth}.",
        ExpertsStacked { bytes } =>
            "Loading needs {bytes} more on each card, to stack experts. The figures include it only for the last card.",
    }
}

/// A fact about memory that could be avoided, with what it holds of the peak, and the cure.
pub fn avoidable(fact: &Fact, held: Bytes) -> String {
    let what = of(fact);
    sentences! { fact;
        MathAttention { usable, reasons, scores: None } =>
            "{what} That holds {held} of the peak. {}" + [cure_for_math(usable, reasons)],
        MathAttention { usable, reasons, .. } =>
            "{what} Those of one call take {held}. {}" + [cure_for_math(usable, reasons)],
        ReferenceKernel { package, .. } =>
            "{what} That holds at least {held} of the peak. `pip install {package}` replaces it with a kernel.",
        _ => "{what} They hold {held} of the peak. Run the model under torch.no_grad() or torch.inference_mode().",
    }
}

/// What is added for an overestimate, if memory ran out.
pub fn after_running_out(fact: &Fact) -> String {
    sentences! { fact;
        WentWithoutFlash { version } =>
            "It might fit with flash-attn {version}, which it ran without. If the real machine has it, set \
             {FLASH_ATTN}={version}.",
        HubLayersNotFetched { .. } => "It might fit with the Hub's kernels, which a dry run does not fetch.",
        _ => "{}" + [of(fact)],
    }
}

/// The work that a process made ready for, and never did.
pub fn undone(has_optimizer: bool) -> &'static str {
    match has_optimizer {
        true => "Its optimizer never took a step, so a whole step of training is not counted.",
        false => "It loaded a model and never ran it, so only the weights are counted.",
    }
}

const LOOP: &str = "A loop waits for a value that no kernel computed, so it was given others, to end it.";

fn without_hook(on_miss: OnMiss, library: &str) -> String {
    let fix = format!("Look for a newer vramscope, or an older {library}");
    sentences! { on_miss;
        OnMiss::Safety => "A dry run cannot go on safely without it. {fix}",
        OnMiss::Figure => "The figures may be wrong. {fix}.",
        OnMiss::Label => "The totals are right, but some memory may have the wrong purpose or line.",
        OnMiss::Speed => "The run may be slower.",
    }
}

fn cure_for_math(usable: &[String], reasons: &[String]) -> String {
    sentences! { (usable, reasons);
        ([backend, ..], _) =>
            "A fused kernel would take this call: make it under sdpa_kernel([SDPBackend.{backend}, \
             SDPBackend.MATH], set_priority=True).",
        (_, []) => "To see PyTorch's reason, leave MATH out of torch.nn.attention.sdpa_kernel.",
        _ => "PyTorch's reasons: {}." + [reasons.join(". ")],
    }
}

fn why_stub(version: u8, hub_kernel: &Option<String>) -> String {
    sentences! { hub_kernel;
        Some(repository) => "The Hub's kernel {repository} was not fetched",
        None => "flash-attn {version} is not installed",
    }
}

fn used(value: Placeholder) -> String {
    let effect = match value.used_as {
        Use::Branch => "is compared or tested",
        Use::Integer => "becomes an integer",
        Use::Bound => "bounds a slice or a range",
        Use::Size => "sets the size of a tensor",
    };
    format!("A {} that no kernel computed {effect}", if value.is_float { "float" } else { "number" })
}

fn batches(only_first: Option<u64>) -> String {
    only_first.map_or("The rest of the epoch was".into(), |count| format!("The first {count} batches were"))
}

fn side_by_side(windows: u64) -> String {
    format!("To run a clip's {windows} windows side by side, multiply --batch by {windows}.")
}
