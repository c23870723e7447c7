"""transformers: labels for its caches, flash-attn where it is asked for, and `--no-weights`."""

import os

from ...._protocol import variables
from ...hooks import FIGURE, LABEL, SAFETY, SPEED, Patch, Prepare, Replace

_MODEL = "transformers.modeling_utils:PreTrainedModel"
#: The methods that raise if a version of flash-attn is missing. From 5.6, one is told which.
_CHECKS = "{0}._check_and_enable_flash_attn_{1} | {0}._flash_attn_{1}_can_dispatch"

# fmt: off
#: The worker installs this one, if it stands in for the kernels of quantized experts.
PACKED_EXPERTS = Patch("transformers.integrations.moe:_grouped_mm", "timing.launches.fuse_experts", FIGURE, uses="input weight offs", since=(5, 6), when=False)
PATCHES = [
    PACKED_EXPERTS,
    Prepare("transformers.cache_utils:Cache.update", "adapters.transformers.caches.watch_all", LABEL, when=True),
    Replace("transformers.utils.import_utils:create_import_structure_from_path", "adapters.transformers.model_index.read_once", SPEED),
    Patch("transformers.integrations.hub_kernels:use_kernel_func_from_hub_with_fallback", "slow_paths.watch_references", LABEL, uses="package", since=(5, 27)),
    Patch("transformers.generation.utils:GenerationMixin._sample", "skipping.programs.shorten", SPEED, uses="input_ids logits_processor stopping_criteria generation_config synced_gpus streamer"),
    Replace("transformers.utils:is_flash_attn_2_available", "attention.models.flag_checks_for_2", FIGURE),
    Replace("transformers.utils:is_flash_attn_3_available", "attention.models.flag_checks_for_3", FIGURE, since=(5, 0)),
    Patch(_CHECKS.format(_MODEL, 2), "attention.models.provide_2", SPEED, until=(4, 57)),
    Patch(_CHECKS.format(_MODEL, 3), "attention.models.provide_3", SPEED, since=(4, 54), until=(4, 57)),
    Patch(f"{_MODEL}._flash_attn_can_dispatch", "attention.models.provide_chosen", SPEED, uses="flash_attn_version", since=(5, 6)),
    Patch("transformers.dynamic_module_utils:get_imports", "attention.models.provide_to_remote_code", SPEED),
    Replace(f"{_MODEL}.from_pretrained", "checkpoints.missing.supply_to_transformers", SAFETY, when=variables.NO_WEIGHTS in os.environ),
]
# fmt: on
