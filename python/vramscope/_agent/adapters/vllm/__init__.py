"""Lets stock vLLM size its cache on the virtual GPU, and records what it found. The sizing is never changed.

- `engine` records the settings and the cache, in the process that schedules.
- `ranks` records what each rank takes, and gives it the context that a real one has.
- `tokens` gives requests their tokens.
- `fallbacks` flags the paths that a production image would not take.
- `models` loads a model with no weights.
- `server` keeps `vllm serve` to this machine, and ends it once it is ready.

`stubs.vllm` stands in for the kernels that vLLM and FlashInfer would compile.
"""

import os

from ...._protocol import variables
from ...hooks import FIGURE, SAFETY, SPEED, Patch, Prepare, Replace

_HERE = "adapters.vllm"
_CORE = "vllm.v1.engine.core:EngineCore"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_RUNNERS = (
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.{0} | vllm.v1.worker.gpu_model_runner:GPUModelRunner.{0}"
)
_COMMUNICATORS = "vllm.distributed.device_communicators"
_CHECKS_OF_FLAGS = " | ".join(
    f"vllm.entrypoints.{package}.cli_args:validate_parsed_serve_args"
    for package in ("common", "launchers", "openai")
)
#: The functions with which FlashInfer gets kernels and their headers, and checks and links them.
_FETCHERS = " | ".join(
    f"flashinfer.jit.cubin_loader:{name}"
    for name in (
        *("get_artifact", "get_cubin", "download_trtllm_headers"),
        *("get_meta_hash", "ensure_symlink", "verify_symlinked_headers", "setup_cubin_loader"),
    )
)

# fmt: off
PATCHES = [
    Patch(_CHECKS_OF_FLAGS, f"{_HERE}.server.keep_to_loopback", SAFETY),
    Patch("uvicorn.server:Server.startup", f"{_HERE}.server.stop_when_ready", SAFETY),
    Patch("vllm.engine.arg_utils:EngineArgs.create_engine_config", f"{_HERE}.models.leave_out_weights", SAFETY, when=variables.NO_WEIGHTS in os.environ),
    Patch("vllm.model_executor.models.registry:_run_in_subprocess", f"{_HERE}.models.inspect_in_a_fork", SPEED),
    Patch(f"{_SCHEDULER}.schedule", f"{_HERE}.tokens.schedule", SAFETY),
    Patch(f"{_SCHEDULER}.update_from_output", f"{_HERE}.tokens.supply", SAFETY, uses="scheduler_output model_runner_output"),
    Patch(f"{_CORE}.__init__", f"{_HERE}.engine.start", FIGURE, uses="vllm_config"),
    Patch(f"{_CORE}.collective_rpc", f"{_HERE}.engine.stop_with_the_ranks", FIGURE, uses="method"),
    Prepare(_WORKER, f"{_HERE}.ranks.add_stop", FIGURE),
    Patch(f"{_WORKER}.init_device", f"{_HERE}.ranks.init_device", FIGURE),
    Patch(f"{_WORKER}.load_model", f"{_HERE}.ranks.load_model", FIGURE),
    Patch(f"{_WORKER}.initialize_from_config", f"{_HERE}.ranks.allocate_cache", FIGURE, uses="kv_cache_config"),
    *(
        Patch(f"{_WORKER}.{stage}", f"{_HERE}.ranks.record_failure", SPEED)
        for stage in ("init_device", "load_model", "determine_available_memory", "initialize_from_config", "compile_or_warm_up_model")
    ),
    Patch(_RUNNERS.format("profile_run"), f"{_HERE}.ranks.profile", FIGURE),
    Patch(_RUNNERS.format("capture_model"), f"{_HERE}.ranks.capture", FIGURE),
    # The all-reduces that do not go through NCCL.
    Patch(f"{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce.all_reduce", "stubs.vllm.all_reduce", FIGURE, uses="inp"),
    Patch(f"{_COMMUNICATORS}.symm_mem:SymmMemCommunicator.all_reduce", "stubs.vllm.all_reduce", FIGURE, uses="inp"),
    Patch("flashinfer.comm:allreduce_fusion", "stubs.vllm.all_reduce", FIGURE, uses="input workspace", since=(0, 7)),
    # What would be compiled or fetched on first use.
    Prepare("vllm.utils.deep_gemm", "stubs.vllm.provide_nvcc", SPEED),
    Patch("triton.runtime.jit:JITFunction.run", "stubs.vllm.run_triton", SPEED),
    Patch("flashinfer.jit.core:JitSpec.build_and_load", "stubs.vllm.load_module", SPEED),
    Patch(_FETCHERS, lambda _call: b"stub", SPEED),
    Replace("cutlass.cute:compile", "stubs.vllm.Compiler", SPEED),
]
# fmt: on
