"""PyTorch: labels for memory, the clock's hooks, `--world-size`, downloads, and a quick `torch.compile`."""

import os

from ...._protocol import variables
from ...hooks import FIGURE, LABEL, SAFETY, SPEED, EagerPatch, Patch, Prepare, Replace

_C10D = "torch.distributed.distributed_c10d"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_FSDP1 = "torch.distributed.fsdp._runtime_utils"
_CODE = "torch._inductor.codecache"
_AUTOGRAD = "torch._functorch._aot_autograd.autograd_cache"
_FOLDERS = "torch._inductor.runtime.cache_dir_utils"
_BENCHMARKS = "torch._inductor.runtime.benchmarking"

_IS_GUARDED = variables.INBOXES in os.environ
_HAS_STEPS = os.environ.get(variables.STEPS, "0") != "0"
_IS_TIMED = variables.has_clock()
_IS_ALONE = variables.is_dry_run() and variables.WORLD_SIZE in os.environ

# fmt: off
_IN_ANY_RUN = [
    EagerPatch("torch:nn.Module.__setstate__", "phases.copy_module", LABEL, when=True),
    *(EagerPatch(f"torch:nn.Module.{name}", "phases.move_module", LABEL, when=True) for name in ("to", "cuda", "to_empty")),
    EagerPatch("torch:autograd._engine_run_backward", "phases.run_backward", FIGURE, when=True),
    EagerPatch("torch:optim.Optimizer.add_param_group", "phases.add_to_optimizer", FIGURE, when=True),
    Replace("torch:nn.modules.module._has_any_global_hook", "phases.hide_forward_hook", SPEED, since=(2, 11), when=True),
    Prepare("torch.nn.attention:sdpa_kernel", "slow_paths.watch_attention", LABEL, after_cuda=True),
    EagerPatch("torch.utils.checkpoint:_infer_device_type", "phases.note_checkpointing", SPEED, when=True, after_cuda=True),
    Replace("torch:_C._set_grad_enabled", "slow_paths.keep_gradients_off", SPEED, when=os.environ.get(variables.CURE) == "no_grad"),
    Patch(f"{_C10D}:init_process_group", "outcome.join_job", FIGURE, when=True),
    Patch(f"{_FSDP2}:foreach_all_gather", "adapters.torch.fsdp.gather", LABEL, when=True),
    Patch(f"{_FSDP2}:foreach_all_gather_copy_out", "adapters.torch.fsdp.copy_out", LABEL, uses="fsdp_params", when=True),
    Patch(f"{_FSDP2}:foreach_reduce", "adapters.torch.fsdp.reduce", LABEL, uses="unsharded_grads", when=True),
    Patch(f"{_FSDP1}:_unshard", "adapters.torch.fsdp.gather_flat", LABEL, uses="handle", when=True),
    Patch(f"{_FSDP1}:_reduce_grad", "adapters.torch.fsdp.reduce_flat", LABEL, uses="handle", when=True),
    Patch(f"{_CODE}:PyCodeCache.load_by_key_path", "adapters.torch.inductor.map_lines", LABEL, when=True),
]
_STEPS = [
    Patch("torch:utils.data.dataloader._BaseDataLoaderIter.__init__", "steps.loaders.start_epoch", FIGURE, uses="loader", when=_HAS_STEPS),
    Patch("torch:utils.data.dataloader._BaseDataLoaderIter.__next__", "steps.loaders.next_batch", FIGURE, when=_HAS_STEPS),
    # At exit torch waits 5 s for each persistent worker before it ends it, and the run would look stalled.
    Patch("torch:utils.data.dataloader._MultiProcessingDataLoaderIter._clean_up_worker", lambda call: call.first.terminate(), SPEED, until=(2, 11)),
]
_CLOCK = [
    Patch("torch:utils.data.dataloader._BaseDataLoaderIter.__next__", "timing.launches.next_batch", SPEED, when=_IS_TIMED, after_cuda=True),
    Patch("torch.cuda:_sleep", "timing.launches.sleep", FIGURE, when=_IS_TIMED, after_cuda=True),
    Patch("torch.cuda:Event.elapsed_time", "timing.launches.elapsed_time", FIGURE, uses="end_event", when=_IS_TIMED, after_cuda=True),
    Replace("torch._inductor.runtime.triton_heuristics:CachingAutotuner.run", "timing.launches.time_generated", FIGURE, when=_IS_TIMED, after_cuda=True),
]
_FILES = [
    Patch("torch.hub:download_url_to_file", "downloads.keep_checkpoint", SPEED, uses="dst", when=_IS_GUARDED),
    Patch("torch.hub:get_dir", "downloads.checkpoint_folder", SPEED, when=_IS_GUARDED),
    Prepare("torch", "checkpoints.missing.spare_the_ram", SPEED, when=variables.NO_WEIGHTS in os.environ),
    Patch("torch:load", "checkpoints.unspared.load", SPEED, uses="f mmap", when=variables.NO_WEIGHTS in os.environ),
]
#: The worker of `fit` installs these too, since a cell may stand for several ranks.
GROUPS = [
    Patch(f"{_C10D}:_new_process_group_helper", "world.groups.make_group", SAFETY, uses="global_ranks_in_group group_name group_rank group_size store", when=_IS_ALONE),
    Patch(f"{_C10D}:split_group", "world.groups.split_group", FIGURE, uses="parent_pg split_ranks", when=_IS_ALONE),
]
_WORLD_SIZE = [
    Patch("torch.distributed.launcher.api:launch_agent", "world.launchers.keep_to_this_machine", SAFETY, uses="config", when=_IS_ALONE),
    Replace("torch.distributed.rendezvous:_create_c10d_store", "world.groups.store_of_its_own", SAFETY, when=_IS_ALONE),
    *GROUPS,
    Replace(f"{_C10D}:ProcessGroupGloo", "world.gloo.unconnected", SAFETY, when=_IS_ALONE),
    Patch(f"{_C10D}:_new_process_group_helper", "world.gloo.make_group", SAFETY, when=_IS_ALONE),
    Patch(f"{_C10D}:all_reduce", "world.gloo.all_reduce", FIGURE, uses="tensor op group", when=_IS_ALONE),
    Patch(f"{_C10D}:gather", "world.gloo.gather", FIGURE, uses="tensor gather_list group", when=_IS_ALONE),
    Patch(f"{_C10D}:monitored_barrier", lambda _call: None, SPEED, when=_IS_ALONE),
    Patch(f"{_C10D}:init_process_group", "world.messages.join", FIGURE, when=_IS_ALONE),
    Patch(f"{_C10D}:isend", "world.messages.send", FIGURE, uses="tensor dst group", when=_IS_ALONE),
    Patch(f"{_C10D}:irecv", "world.messages.receive", FIGURE, uses="tensor src group", when=_IS_ALONE),
    Patch(f"{_C10D}:batch_isend_irecv", "world.messages.batch", FIGURE, when=_IS_ALONE),
    Patch(f"{_C10D}:broadcast_object_list", "world.messages.broadcast_objects", FIGURE, uses="object_list src group", when=_IS_ALONE),
]
_COMPILE = [
    Patch(f"{_FOLDERS}:cache_dir", "compilers.folders.inductor", SAFETY),
    Patch(f"{_FOLDERS}:default_cache_dir", "compilers.folders.default", SAFETY),
    Patch(f"{_FOLDERS}:triton_cache_dir", "compilers.folders.triton", SAFETY),
    Patch("torch._inductor.remote_cache:create_cache", "compilers.folders.refuse_remote", FIGURE),
    Patch(f"{_AUTOGRAD}:autograd_cache_key", "compilers.graphs.autograd_key", FIGURE, uses="gm|mod example_inputs"),
    Patch(f"{_AUTOGRAD}:AOTAutogradCache._lookup", "compilers.graphs.look_up_autograd", SPEED, uses="key"),
    Patch(f"{_AUTOGRAD}:AOTAutogradCache.save", "compilers.graphs.save_autograd", SPEED, uses="key"),
    Patch(f"{_CODE}:compiled_fx_graph_hash", "compilers.graphs.inductor_key", FIGURE, uses="gm example_inputs"),
    Patch(f"{_CODE}:FxGraphCache._lookup_graph", "compilers.graphs.look_up_inductor", SPEED, uses="key"),
    Patch(f"{_CODE}:FxGraphCache._save_graph", "compilers.graphs.save_inductor", SPEED, uses="key"),
    Patch(f"{_CODE}:build_code_hash", "compilers.versions.of_torch", SPEED, uses="roots hasher"),
    Patch("torch._inductor.compile_fx:compile_fx", "compilers.graphs.watch_autograd", SPEED),
    Patch("torch._inductor.compile_fx:_compile_fx_inner", "compilers.graphs.watch_inductor", SPEED),
    Patch("torch._inductor.triton_bundler:TritonBundler.is_enabled", "compilers.graphs.leave_out_kernels", FIGURE),
    Patch(f"{_BENCHMARKS}:InductorBenchmarker.benchmark_gpu | {_BENCHMARKS}:TritonBenchmarker.benchmark_gpu", "compilers.tuning.benchmark_for_inductor", FIGURE, uses="_callable"),
]
# fmt: on

PATCHES = [*_WORLD_SIZE, *_IN_ANY_RUN, *_STEPS, *_CLOCK, *_FILES, *_COMPILE]
