"""DeepSpeed.

- `launcher` keeps the `deepspeed` command to this machine.
- `offload` keeps what goes to the host from taking RAM.
- `categories` labels its shards and buffers, on a real card too.

`stubs.deepspeed` stands in for the optimizers that it would compile.
"""

from ...hooks import FIGURE, LABEL, SAFETY, SPEED, Patch, Prepare

_HERE = "adapters.deepspeed"
_LABELS = f"{_HERE}.categories"
_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_PARTITIONS = "deepspeed.runtime.zero.partition_parameters"
_BUILDER = "deepspeed.ops.op_builder.builder"
_STAGES_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"

# fmt: off
PATCHES = [
    Patch("deepspeed.launcher.runner:parse_args", f"{_HERE}.launcher.parse_for_this_machine", SAFETY),
    Patch("deepspeed.launcher.runner:parse_inclusion_exclusion", f"{_HERE}.launcher.keep_first_host", SAFETY),
    Prepare("deepspeed.launcher.multinode_runner", f"{_HERE}.launcher.run_adapted_runner", SAFETY),
    Patch(f"{_BUILDER}:OpBuilder.load", "stubs.deepspeed.load", FIGURE),
    Patch(f"{_BUILDER}:installed_cuda_version", "stubs.deepspeed.cuda_version", SPEED),
    Prepare(_ENGINE, f"{_HERE}.offload.spare_the_ram", SPEED),
    Patch(f"{_ENGINE}.__init__", f"{_HERE}.offload.move_weights", SPEED),
    Patch(f"{_PARTITIONS}:Init._partition_param", f"{_HERE}.offload.move_weights", SPEED),
    Prepare(_ENGINE, f"{_LABELS}.begin", LABEL, when=True),
    Patch(f"{_ENGINE}.__init__", f"{_LABELS}.take_model", LABEL, when=True),
    Patch(f"{_ENGINE}._take_model_step", f"{_LABELS}.step", LABEL, when=True),
    Patch(f"{_ENGINE}._configure_optimizer", f"{_LABELS}.remember_wrapper", LABEL, when=True),
    Patch(f"{_PARTITIONS}:free_param", f"{_LABELS}.free_weight", LABEL, when=True),
    Patch(f"{_PARTITIONS}:_dist_allgather_fn", f"{_LABELS}.gather_weights", LABEL, uses="input_tensor output_tensor", when=True),
    Patch(f"{_STAGES_1_AND_2}._release_ipg_buffers", f"{_LABELS}.label_first", LABEL, when=True),
]
for _zero in (_STAGES_1_AND_2, _STAGE_3):
    PATCHES += [
        Patch(f"{_zero}.__init__", f"{_LABELS}.remember", LABEL, when=True),
        Patch(f"{_zero}.reduce_ready_partitions_and_remove_grads", f"{_LABELS}.reduce_gradient", LABEL, uses="param", when=True),
        Patch(f"{_zero}._optimizer_step", f"{_LABELS}.step_group", LABEL, when=True),
    ]
# fmt: on
