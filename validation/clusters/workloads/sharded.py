"""An MPT or a Llama trained on random tokens under FSDP, with float32 shards and bfloat16 compute.

Start it with torchrun. The defaults are torchtitan's recipe; the flags reach llm-foundry's and fms-fsdp's.
"""

import argparse
import os
from collections import Counter

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--family", choices=["llama", "mpt"], default="llama")
for name in ("hidden", "layers", "heads", "mlp", "vocab", "length"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--kv-heads", type=int)
for name in ("micro-batch", "accumulation", "replicas"):
    parser.add_argument(f"--{name}", type=int, default=1)
parser.add_argument("--fsdp", type=int, choices=[1, 2], default=2, help="the wrapper class, or fully_shard")
parser.add_argument(
    "--zero", type=int, choices=[2, 3], default=3, help="2 keeps gathered weights for the backward pass"
)
parser.add_argument("--reduce", choices=["float32", "bfloat16"], default="float32")
parser.add_argument("--checkpointing", choices=["none", "full", "selective"], default="none")
parser.add_argument("--compile", action="store_true", help="each layer")
parser.add_argument("--fused-norm", action="store_true", help="Llama's RMSNorm is one kernel")
parser.add_argument("--rotary", choices=["complex", "real"], default="complex")
parser.add_argument("--attention", choices=["flash", "cudnn"], default="flash")
parser.add_argument("--loss", choices=["float32", "bfloat16", "compiled"], default="float32")
parser.add_argument("--optimizer", choices=["foreach", "fused", "loop"], default="foreach")
parser.add_argument("--iterations", type=int, default=10)
args = parser.parse_args()

world, mpt = int(os.environ.get("WORLD_SIZE", 1)), args.family == "mpt"
kv_heads, head_width = args.kv_heads or args.heads, args.hidden // args.heads
if args.replicas < 1 or world % args.replicas:
    parser.exit(2, f"impossible layout: --replicas {args.replicas} does not divide {world} ranks\n")


class StepwiseNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype) * self.weight


def norm() -> nn.Module:
    return (nn.LayerNorm if mpt else nn.RMSNorm if args.fused_norm else StepwiseNorm)(args.hidden, eps=1e-5)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    pairs = x.float().unflatten(-1, (-1, 2))
    if args.rotary == "complex":
        turned = torch.view_as_real(torch.view_as_complex(pairs) * turns)
    else:
        turned = (pairs.unsqueeze(-2) * turns).sum(-1)
    return turned.flatten(-2).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (
        F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
        .transpose(1, 2)
        .flatten(2)
    )


class MptLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = norm(), norm()
        self.qkv, self.out = nn.Linear(args.hidden, 3 * args.hidden), nn.Linear(args.hidden, args.hidden)
        self.up, self.down = nn.Linear(args.hidden, args.mlp), nn.Linear(args.mlp, args.hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(attend(*self.qkv(self.norm1(x)).unflatten(-1, (-1, head_width)).chunk(3, 2)))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class LlamaLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = norm(), norm()
        widths = (args.hidden, kv_heads * head_width, kv_heads * head_width, args.hidden, args.mlp, args.mlp)
        self.q, self.k, self.v, self.out, self.gate, self.up = (
            nn.Linear(args.hidden, n, bias=False) for n in widths
        )
        self.down = nn.Linear(args.mlp, args.hidden, bias=False)

    def attention(self, x: Tensor) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, head_width)) for linear in (self.q, self.k, self.v))
        q, k = rotate(q, turns), rotate(k, turns)
        k, v = (t.unsqueeze(3).expand(-1, -1, -1, args.heads // kv_heads, -1).flatten(2, 3) for t in (k, v))
        return self.out(attend(q, k, v))

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(args.vocab, args.hidden)
        self.positions = nn.Embedding(args.length, args.hidden) if mpt else None
        self.layers = nn.ModuleList((MptLayer if mpt else LlamaLayer)() for _ in range(args.layers))
        self.norm = norm()
        self.head = None if mpt else nn.Linear(args.hidden, args.vocab, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.positions.weight if mpt else self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return F.linear(self.norm(x), (self.embedding if mpt else self.head).weight)


def selective_contexts() -> tuple:
    """Keep attention's output and every other product."""
    aten, products = torch.ops.aten, Counter()
    attention = (
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_cudnn_attention.default,
    )

    def policy(context, op, *_, **__) -> CheckpointPolicy:
        products[context.is_recompute] += op == aten.mm.default
        kept = op in attention or (op == aten.mm.default and products[context.is_recompute] % 2 == 1)
        return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits.flatten(0, 1)
    return (
        F.cross_entropy(logits if args.loss == "bfloat16" else logits.float(), labels.flatten())
        / args.accumulation
    )


device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
hybrid = args.replicas > 1
shape, names = (
    ((args.replicas, world // args.replicas), ("replicate", "shard")) if hybrid else ((world,), ("shard",))
)
mesh = dist.init_device_mesh("cuda", shape, mesh_dim_names=names)

with device:
    angles = torch.outer(torch.arange(args.length), 1e4 ** -(torch.arange(0, head_width, 2) / head_width))[
        :, None
    ]
cos, sin = angles.cos(), angles.sin()
turns = (
    torch.complex(cos, sin)
    if args.rotary == "complex"
    else torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
)

with torch.device("meta"):
    model = Model()
for i, layer in enumerate(model.layers):
    if args.checkpointing != "none":
        options = {"context_fn": selective_contexts} if args.checkpointing == "selective" else {}
        layer = checkpoint_wrapper(layer, preserve_rng_state=False, **options)
    model.layers[i] = torch.compile(layer) if args.compile else layer

precision = {"param_dtype": torch.bfloat16, "reduce_dtype": getattr(torch, args.reduce)}
if args.fsdp == 2:
    options = {"mesh": mesh, "mp_policy": fsdp.MixedPrecisionPolicy(**precision)}
    for layer in model.layers:
        fsdp.fully_shard(
            layer, reshard_after_forward=args.zero == 3 and layer is not model.layers[-1], **options
        )
    fsdp.fully_shard(model, reshard_after_forward=False, **options).to_empty(device=device)
else:
    strategy = [["SHARD_GRAD_OP", "FULL_SHARD"], ["_HYBRID_SHARD_ZERO2", "HYBRID_SHARD"]][hybrid][
        args.zero == 3
    ]
    model = fsdp.FullyShardedDataParallel(
        model,
        device_mesh=mesh,
        device_id=device,
        auto_wrap_policy=ModuleWrapPolicy([type(model.layers[0])]),
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        mixed_precision=fsdp.MixedPrecision(**precision),
        param_init_fn=lambda module: module.to_empty(device=device, recurse=False),
        use_orig_params=True,
    )
for p in model.parameters():
    nn.init.constant_(p, 0.01)
optimizer = torch.optim.AdamW(
    model.parameters(), lr=3e-4, foreach=args.optimizer == "foreach", fused=args.optimizer == "fused"
)
loss_of = torch.compile(cross_entropy) if args.loss == "compiled" else cross_entropy

with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if args.attention == "cudnn" else SDPBackend.FLASH_ATTENTION):
    for _ in range(args.iterations):
        optimizer.zero_grad()
        for _ in range(args.accumulation):
            tokens, labels = torch.randint(args.vocab, (2, args.micro_batch, args.length), device=device)
            loss_of(model(tokens), labels).backward()
        if args.fsdp == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        else:
            model.clip_grad_norm_(1.0)
        optimizer.step()
dist.destroy_process_group()
