"""Adapts the libraries that need care, such as those that upload, download or wait for other ranks."""

from __future__ import annotations

import functools
import importlib
import os
from types import ModuleType

from ..._protocol import variables
from ..imports import when_imported
from .attention import packages

#: For each module of the program's, the function of this package that adapts it.
_ALWAYS = {
    "ctypes": "shared_libraries.redirect",
    "cuda.bindings.runtime": "shared_libraries.redirect_bindings",
    "huggingface_hub.hf_api": "hub_uploads.allow_reading_methods",
    "huggingface_hub.utils._http": "hub_uploads.allow_reading_requests",
    "mlflow.tracking._tracking_service.registry": "mlflow.redirect_tracking",
    "mlflow.tracking._model_registry.registry": "mlflow.redirect_models",
    "mlflow.store.artifact.artifact_repository_registry": "mlflow.skip_uploads",
    "transformers.utils": "attention.models.note_probes",
    "transformers.utils.import_utils": "model_index.read_once",
    "transformers.modeling_utils": "attention.models.provide_when_chosen",
    "transformers.dynamic_module_utils": "attention.models.provide_to_remote_code",
    "bitsandbytes._ops": "bitsandbytes.compile_on_first_call",
    "kernels": "attention.hub_kernels.replace",
    "deepspeed.launcher.runner": "deepspeed.launcher.keep_to_this_machine",
    "deepspeed.launcher.multinode_runner": "deepspeed.launcher.run_adapted_runner",
    "deepspeed.ops.op_builder.builder": "deepspeed.kernels.stand_in",
    "deepspeed.runtime.engine": "deepspeed.offload.install",
    "torch._inductor.fx_passes.joint_graph": "compilers.constants.compute",
    "aim": "trackers.aim",
    "clearml": "trackers.clearml",
    "comet_ml": "trackers.comet",
    "neptune": "trackers.neptune",
    "neptune_scale": "trackers.neptune_scale",
    "swanlab": "trackers.swanlab",
    "trackio": "trackers.trackio",
    "wandb": "trackers.wandb",
    "wandb.apis.public": "trackers.wandb_api",
}
_COMPILERS = [
    ("torch._functorch._aot_autograd.autograd_cache", "compilers.graphs.keep_autograd_graphs"),
    ("torch._inductor.codecache", "compilers.graphs.keep_inductor_graphs"),
    ("torch._inductor.codecache", "compilers.versions.of_torch"),
    ("torch._inductor.compile_fx", "compilers.graphs.watch_compiling"),
    ("torch._inductor.remote_cache", "compilers.folders.refuse_remote"),
    ("torch._inductor.runtime.benchmarking", "compilers.tuning.shorten_inductor"),
    ("torch._inductor.runtime.cache_dir_utils", "compilers.folders.redirect"),
    ("torch._inductor.triton_bundler", "compilers.graphs.leave_out_kernels"),
    ("triton.backends", "compilers.kernels.stub_generated"),
    ("triton.compiler.compiler", "compilers.versions.of_triton"),
    ("triton.runtime.autotuner", "compilers.tuning.shorten_triton"),
    ("triton.runtime.build", "compilers.kernels.keep_launchers"),
    ("triton.runtime.cache", "compilers.kernels.keep_kernels"),
    ("triton.runtime.cache", "compilers.versions.of_triton"),
    ("triton.testing", "compilers.tuning.shorten_do_bench"),
]
#: vLLM moves its modules often, so some are here under several names.
_VLLM = [
    ("vllm", "vllm.kernels.stand_in"),
    ("vllm.engine.arg_utils", "vllm.models.leave_out_weights"),
    ("vllm.entrypoints.common.cli_args", "vllm.server.watch"),
    ("vllm.entrypoints.launchers.cli_args", "vllm.server.watch"),
    ("vllm.entrypoints.openai.cli_args", "vllm.server.watch"),
    ("vllm.model_executor.models.registry", "vllm.models.inspect_in_a_fork"),
    ("vllm.v1.core.sched.scheduler", "vllm.tokens.supply"),
    ("vllm.v1.engine.core", "vllm.engine.watch"),
    ("vllm.v1.worker.gpu_worker", "vllm.ranks.watch"),
]
_UNDER_A_FILE_GUARD = {
    "huggingface_hub.file_download": "hub_downloads.keep_hub_files",
    "huggingface_hub._snapshot_download": "hub_downloads.keep_hub_snapshots",
    "huggingface_hub.hf_api": "hub_downloads.keep_hub_revisions",
    "huggingface_hub.utils._auth": "hub_login.keep_refreshes",
    "torch.hub": "hub_downloads.keep_checkpoints",
}
_WITHOUT_WEIGHTS = {
    "huggingface_hub.file_download": "hub_weights.fetch_only_headers",
    "torch": "missing_weights.spare_the_ram",
    "transformers.modeling_utils": "missing_weights.supply",
}
_HUB_CACHE_READERS = ("file_download", "_snapshot_download", "hf_api")


def install() -> None:
    packages.install()
    hooks = [*_ALWAYS.items(), *_COMPILERS, *_VLLM]
    if variables.INBOXES in os.environ:
        hooks += _UNDER_A_FILE_GUARD.items()
    if variables.NO_WEIGHTS in os.environ:
        hooks += _WITHOUT_WEIGHTS.items()
    if variables.USERS_HUB_CACHE in os.environ:
        hooks += [(f"huggingface_hub.{name}", "hub_cache.show_cached") for name in _HUB_CACHE_READERS]
    for name, hook in hooks:
        when_imported(name, functools.partial(_call, hook))


def _call(hook: str, module: ModuleType) -> None:
    """Every process comes by here, so a hook's file is imported only when it is needed."""
    file, function = hook.rsplit(".", 1)
    getattr(importlib.import_module(f".{file}", __package__), function)(module)
