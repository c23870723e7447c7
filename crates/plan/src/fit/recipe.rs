//! The configs that have a trainer do a job. A cell is run with them, and `plan` gives them to the user.

use itertools::Itertools;
use serde_json::{Map, Value, json};
use vramscope_gpus::overheads::CARDS_IN_A_MACHINE;
use vramscope_protocol::job::{Amp, Choice, Job, Optimizer, Quantization, Trainer};
use vramscope_report::{Recipe, Strategy};

use super::pool::Cell;

/// The job with the choices that trainers make where the user makes none.
pub fn with_defaults(job: &Job) -> Job {
    let mut job = job.clone();
    if job.trainer.is_some() {
        let is_float16 = job.dtype.as_deref().map_or(job.lacks_bfloat16, |dtype| dtype == "float16");
        let (amp, narrow) = if is_float16 { (Amp::Fp16, "float16") } else { (Amp::Bf16, "bfloat16") };
        let dtype = match (job.lora, *job.amp.get_or_insert(amp)) {
            (None, _) => "float32",
            (Some(_), Amp::Fp16) => "float16",
            (Some(_), _) => narrow,
        };
        job.dtype.get_or_insert(dtype.into());
        job.optimizer.get_or_insert(Optimizer::AdamwFused);
    }
    job
}

/// With `steps`, the trainer stops after that many.
pub fn of(cell: &Cell, steps: Option<u64>) -> Option<Recipe> {
    let job = with_defaults(&cell.job);
    let mut arguments = arguments(&job, cell.shape.batch);
    arguments.extend(steps.map(|steps| ("max_steps".into(), steps.into())));
    let trainer = match job.trainer? {
        Trainer::Transformers => how_to_load(&job) + &yaml(&arguments),
        Trainer::Trl => yaml(&for_sft_script(&job, cell.shape.length)) + &yaml(&arguments),
    };
    let cards_per_machine = cell.gpu.cluster.cards_per_machine.unwrap_or(CARDS_IN_A_MACHINE);
    let allocator = job.alloc_conf.iter().filter(|settings| !settings.is_empty());
    let reminder =
        allocator.map(|settings| format!("# export PYTORCH_CUDA_ALLOC_CONF={}\n", quoted(settings)));
    let accelerate = String::from_iter(reminder) + &yaml(&launcher(&job, cards_per_machine));
    Some(Recipe { accelerate, trainer })
}

type Settings = Map<String, Value>;

/// Those that are `null` are left out.
fn settings(all: Value) -> Settings {
    let Value::Object(mut settings) = all else { unreachable!("each caller writes an object") };
    settings.retain(|_, value| !value.is_null());
    settings
}

/// With tensor parallelism transformers shards the model as it loads, and accelerate leaves it alone.
fn accelerate_shards(job: &Job) -> bool {
    job.strategy == Some(Strategy::Fsdp) && job.mesh.tensor_parallel.is_none()
}

fn launcher(job: &Job, cards_per_machine: u32) -> Settings {
    let kind = match job.cards {
        1 => "NO",
        _ if accelerate_shards(job) => "FSDP",
        _ => "MULTI_GPU",
    };
    let fsdp = json!({
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": true,
        "fsdp_cpu_ram_efficient_loading": true,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    });
    let mesh = json!({
        "parallelism_config_dp_replicate_size": job.mesh.replicas.unwrap_or(1),
        "parallelism_config_dp_shard_size": job.cards / job.mesh.cards(),
        "parallelism_config_cp_size": job.mesh.context_parallel.unwrap_or(1),
    });
    settings(json!({
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": kind,
        "num_machines": job.cards.div_ceil(cards_per_machine),
        "num_processes": job.cards,
        "mixed_precision": job.amp.filter(|amp| *amp != Amp::Off).map_or("no", Amp::name),
        "fsdp_config": accelerate_shards(job).then_some(fsdp),
        "parallelism_config": (accelerate_shards(job) && !job.mesh.is_plain()).then_some(mesh),
    }))
}

fn arguments(job: &Job, batch: u64) -> Settings {
    let optimizer = job.optimizer.map(|optimizer| match optimizer {
        Optimizer::Adamw => "adamw_torch",
        Optimizer::AdamwFused => "adamw_torch_fused",
        Optimizer::Adamw8bit => "adamw_bnb_8bit",
        Optimizer::Adafactor => "adafactor",
        Optimizer::Sgd => "sgd",
    });
    let passes = job.accumulate.unwrap_or(1);
    // Otherwise FSDP keeps every gradient whole until the last pass.
    let syncs_each_pass = (job.strategy == Some(Strategy::Fsdp) && passes > 1)
        .then(|| json!({"gradient_accumulation_kwargs": {"sync_each_batch": true}}));
    let only_the_loss = json!({
        "fused_linear_cross_entropy": true,
        "rope": false, "rms_norm": false, "layer_norm": false, "swiglu": false, "geglu": false,
    });
    settings(json!({
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": passes,
        "gradient_checkpointing": job.checkpointing,
        "bf16": job.amp == Some(Amp::Bf16),
        "fp16": (job.amp == Some(Amp::Fp16)).then_some(true),
        "optim": optimizer,
        "ddp_find_unused_parameters": (job.strategy == Some(Strategy::Ddp)).then_some(false),
        "accelerator_config": syncs_each_pass,
        // transformers cannot save the optimizer of a model that it has sharded itself.
        "save_only_model": job.mesh.tensor_parallel.map(|_| true),
        "torch_compile": job.compile.then_some(true),
        "use_liger_kernel": job.liger.then_some(true),
        "liger_kernel_config": job.liger.then_some(only_the_loss),
    }))
}

fn distributed_config(job: &Job) -> Option<Value> {
    Some(json!({
        "tp_size": job.mesh.tensor_parallel?,
        "fsdp_size": job.cards / job.mesh.cards(),
        "dp_replicate_size": job.mesh.replicas.unwrap_or(1),
        "fsdp_mixed_precision": job.amp != Some(Amp::Off),
    }))
}

fn lora_targets(job: &Job) -> Value {
    if job.lora_targets.is_empty() { json!("all-linear") } else { json!(job.lora_targets) }
}

/// The settings of `trl sft` that are not those of any trainer.
fn for_sft_script(job: &Job, length: Option<u64>) -> Settings {
    let is_nf4 = job.quantize == Some(Quantization::Nf4);
    settings(json!({
        "model_name_or_path": job.model,
        "model_revision": job.revision,
        "trust_remote_code": job.trust_remote_code.then_some(true),
        "dtype": job.dtype,
        "attn_implementation": job.attention,
        "model_init_kwargs": distributed_config(job).map(|config| json!({"distributed_config": config})),
        "load_in_4bit": is_nf4.then_some(true),
        "bnb_4bit_quant_storage": job.dtype.as_ref().filter(|_| is_nf4 && accelerate_shards(job)),
        "load_in_8bit": (job.quantize == Some(Quantization::Int8)).then_some(true),
        "use_peft": job.lora.map(|_| true),
        "lora_r": job.lora,
        "lora_dropout": job.lora.map(|_| 0),
        "lora_target_modules": job.lora.map(|_| lora_targets(job)),
        "max_length": length,
        // TRL refuses to pack sequences that are split among cards.
        "packing": job.mesh.context_parallel.is_none(),
        "packing_strategy": job.mesh.context_parallel.is_none().then_some("wrapped"),
        "pad_to_multiple_of": job.mesh.context_parallel.and(length),
    }))
}

/// Comments with the calls that the user's own script makes before it has a `Trainer`.
fn how_to_load(job: &Job) -> String {
    let storage = job.dtype.as_ref().filter(|_| accelerate_shards(job));
    let quantization = job.quantize.map(|kind| match kind {
        Quantization::Int8 => call("BitsAndBytesConfig", json!({"load_in_8bit": true})),
        _ => call(
            "BitsAndBytesConfig",
            json!({
                "load_in_4bit": true,
                "bnb_4bit_quant_type": "nf4",
                "bnb_4bit_compute_dtype": job.dtype,
                "bnb_4bit_quant_storage": storage,
            }),
        ),
    });
    let options = json!({
        "dtype": job.dtype,
        "attn_implementation": job.attention,
        "distributed_config": distributed_config(job),
    });
    let widened = job.quantize.filter(|_| !accelerate_shards(job));
    let calls = [
        Some(call("from_pretrained", options)),
        quantization,
        widened
            .map(|_| call("prepare_model_for_kbit_training", json!({"use_gradient_checkpointing": false}))),
        job.lora.map(|rank| call("LoraConfig", json!({"r": rank, "target_modules": lora_targets(job)}))),
    ];
    calls.into_iter().flatten().map(|call| format!("# {call}\n")).collect()
}

/// A call in Python, with keyword arguments.
fn call(function: &str, keywords: Value) -> String {
    let keyword = |(name, value): (String, Value)| match value {
        Value::Bool(true) => format!("{name}=True"),
        Value::Bool(false) => format!("{name}=False"),
        Value::Object(_) => format!("{name}={}", call("dict", value)),
        _ => format!("{name}={value}"),
    };
    format!("{function}({})", settings(keywords).into_iter().map(keyword).join(", "))
}

fn quoted(text: &str) -> String {
    shlex::try_quote(&text.replace(char::is_control, " ")).unwrap_or_default().into()
}

/// Each value is written as JSON, which YAML reads as it is.
fn yaml(settings: &Settings) -> String {
    let entry = |(name, value): (&String, &Value)| match value {
        Value::Object(inner) => format!("{name}:\n") + &textwrap::indent(&yaml(inner), "  "),
        _ => format!("{name}: {value}\n"),
    };
    settings.iter().map(entry).collect()
}
