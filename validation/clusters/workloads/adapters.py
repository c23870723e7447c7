"""Fine-tuning of a transformers model on random tokens: in full, with LoRA or with QLoRA, as fms-acceleration timed it.

The model is built from its config, with no weights. Under torchrun with several ranks, FSDP shards it.
"""

import argparse
import os
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", type=Path)
parser.add_argument("--method", choices=["full", "lora", "qlora"], required=True)
parser.add_argument("--batch", type=int, default=4, help="for each card")
parser.add_argument("--length", type=int, default=4096)
parser.add_argument("--rank", type=int, default=16)
parser.add_argument("--float32-norms", action="store_true", help="as TRL prepares a 4-bit model")
parser.add_argument("--layers", type=int, help="in place of the config's")
parser.add_argument("--iterations", type=int, default=10)
args = parser.parse_args()

sharded, quantized = int(os.environ.get("WORLD_SIZE", 1)) > 1, args.method == "qlora"
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
torch.cuda.set_device(device)


def four_bits(linear: nn.Linear) -> nn.Module:
    """Make random weights for one layer on the card, and quantize them. FSDP needs the bits stored as bfloat16."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    options = {
        "quant_type": "nf4",
        "compress_statistics": True,
        "quant_storage": torch.bfloat16 if sharded else torch.uint8,
    }
    layer = Linear4bit(
        linear.in_features, linear.out_features, False, torch.bfloat16, device="meta", **options
    )
    weight = torch.empty_like(linear.weight, device=device).normal_(std=0.02)
    layer.weight = Params4bit(weight, requires_grad=False, module=layer, **options).to(device)
    return layer


config = AutoConfig.from_pretrained(args.config, use_cache=False)
config.num_hidden_layers = args.layers or config.num_hidden_layers
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
for name, module in list(model.named_modules()):
    if quantized and isinstance(module, nn.Linear) and module is not model.lm_head:
        model.set_submodule(name, four_bits(module))
    elif hasattr(module, "weight"):
        nn.init.normal_(module.to_empty(device=device).weight, std=0.02)
        if args.float32_norms and name.endswith("norm"):
            module.float()
with device:
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
model.is_loaded_in_4bit = quantized
model.gradient_checkpointing_enable({"use_reentrant": True})
layer_class = type(model.model.layers[0])

if args.method != "full":
    model.enable_input_require_grads()
    modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
    with device:  # PEFT makes the adapters float32.
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=args.rank, lora_alpha=16, lora_dropout=0.1, target_modules=modules)
        )
if sharded:

    def is_unit(module: nn.Module) -> bool:
        """A unit's weights are all trained or all frozen, so each half of an adapter is its own."""
        is_adapter = args.method != "full" and isinstance(module, nn.Linear) and module.weight.requires_grad
        return is_adapter or isinstance(module, layer_class)

    dist.init_process_group("nccl")
    precision = MixedPrecision(torch.bfloat16, torch.bfloat16) if quantized else None
    model = FullyShardedDataParallel(
        model, auto_wrap_policy=CustomPolicy(is_unit), mixed_precision=precision, device_id=device
    )
model.train()
trained = [p for p in model.parameters() if p.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=2e-5, eps=1e-4)
torch.cuda.empty_cache()

with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
    for _ in range(args.iterations):
        tokens = torch.randint(config.vocab_size, (args.batch, args.length)).to(device)
        with torch.autocast("cuda", torch.bfloat16, enabled=quantized):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        loss.item()  # The Trainer looks at every loss.
        if sharded:
            model.clip_grad_norm_(1.0)
        else:
            nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
if sharded:
    dist.destroy_process_group()
