//! The settings that keep other libraries from uploading, and from caching what a dry run computed.

use std::{fs, io, path::Path, process::Command};

use vramscope_protocol::files::MLFLOW_FOLDER;

/// Caches that a dry run would fill with meaningless results, for a real run to find.
const CACHES: [&str; 13] = [
    "HF_DATASETS_CACHE",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "CUDA_CACHE_PATH",
    "HF_XET_CACHE",
    "CLEARML_CACHE_DIR",
    "TRACKIO_DIR",
    "VLLM_CACHE_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
    "DG_JIT_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "TILELANG_CACHE_DIR",
];

/// Experiment trackers and their telemetry are switched off, since most would fail or wait for the closed network.
/// The agent sees to those that the program switches on again.
const NO_UPLOADS: [(&str, &str); 16] = [
    ("WANDB_MODE", "disabled"),
    ("WANDB_ERROR_REPORTING", "false"),
    ("WEAVE_DISABLED", "true"),
    ("COMET_MODE", "offline"),
    ("COMET_START_ONLINE", "0"),
    ("COMET_AUTO_LOG_ENV_DETAILS", "false"),
    ("COMET_ERROR_TRACKING_ENABLE", "false"),
    ("NEPTUNE_MODE", "debug"),
    ("CLEARML_OFFLINE_MODE", "1"),
    ("SWANLAB_MODE", "disabled"),
    ("DVC_STUDIO_OFFLINE", "true"),
    ("DISABLE_MLFLOW_INTEGRATION", "TRUE"),
    ("MLFLOW_DISABLE_TELEMETRY", "true"),
    ("MLFLOW_ALLOW_FILE_STORE", "true"),
    ("HF_HUB_DISABLE_TELEMETRY", "1"),
    // transformers would have a Space open a pull request on a model that has no safetensors.
    ("DISABLE_SAFETENSORS_CONVERSION", "1"),
];

/// vLLM would post usage statistics, find its own address by way of a public one, and have FlashInfer ask
/// NVIDIA's servers for kernels. A production image has those kernels, and a dry run needs none.
const FOR_VLLM: [(&str, &str); 7] = [
    ("VLLM_NO_USAGE_STATS", "1"),
    ("DO_NOT_TRACK", "1"),
    ("VLLM_HOST_IP", "127.0.0.1"),
    ("VLLM_LOOPBACK_IP", "127.0.0.1"),
    ("FLASHINFER_NO_DOWNLOAD", "1"),
    ("VLLM_HAS_FLASHINFER_CUBIN", "1"),
    // On import, this library of kernels would start a compiler in the background.
    ("HUMMING_DISABLE_PARALLEL_BUILD", "1"),
];

pub fn quiet_libraries(command: &mut Command, scratch: &Path) -> io::Result<()> {
    // MLflow makes its default experiment only if it also makes the folder.
    command.envs(NO_UPLOADS).envs(FOR_VLLM).env("MLFLOW_TRACKING_URI", scratch.join(MLFLOW_FOLDER));
    for cache in CACHES {
        fs::create_dir_all(scratch.join(cache))?;
        command.env(cache, scratch.join(cache));
    }
    Ok(())
}
