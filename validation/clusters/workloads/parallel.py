"""A Llama or GPT trained on random tokens with tensor, pipeline (1F1B) and data parallelism, as in Megatron or nanotron.

Start it with torchrun. Ranks count through tp first, then dp, then pp. Activations are [length x batch, width].
"""

import argparse
import os
from collections import deque

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--family", choices=["llama", "gpt"], default="llama")
for name in ("hidden", "layers", "heads", "mlp", "vocab", "length", "global-batch"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--kv-heads", type=int)
parser.add_argument("--tied", action="store_true", help="the head shares the embedding's weight")
for name in ("tp", "pp", "micro-batch"):
    parser.add_argument(f"--{name}", type=int, default=1)
parser.add_argument("--zero", type=int, choices=[0, 1], default=0)
parser.add_argument("--sequence-parallel", action="store_true")
parser.add_argument("--checkpointing", nargs="?", const="full", choices=["full", "attention"])
parser.add_argument("--attention", choices=["flash", "cudnn", "unfused"], default="flash")
parser.add_argument(
    "--gradients", choices=["float32", "bfloat16"], default="float32", help="as summed and sent"
)
parser.add_argument("--style", choices=["megatron", "nanotron"], default="megatron")
parser.add_argument("--iterations", type=int, default=10)
args = parser.parse_args()

world, tp, pp = int(os.environ.get("WORLD_SIZE", 1)), args.tp, args.pp
llama, nanotron = args.family == "llama", args.style == "nanotron"
kv_heads, head_width = args.kv_heads or args.heads, args.hidden // args.heads
dropout = 0.0 if llama else 0.1
scattered = args.sequence_parallel and tp > 1


def require(holds: bool, problem: str) -> None:
    if not holds:
        parser.exit(2, f"impossible layout: {problem}\n")


def layers_of_stages() -> list[int]:
    """Megatron deals out the layers evenly. nanotron ends a stage once it passes its share of the products."""
    if not nanotron:
        require(args.layers % pp == 0, f"--pp {pp} does not divide {args.layers} layers")
        return [args.layers // pp] * pp
    whole = args.layers + args.vocab / (4 * args.hidden + 3 * args.mlp)
    counts, stage = [0] * pp, 0
    for layer in range(1, args.layers + 1):
        counts[stage] += 1
        stage += layer > whole * (stage + 1) / pp
    require(all(counts[:-1]), f"--pp {pp} leaves a stage with no work")
    return counts


require(min(tp, pp, args.micro_batch, args.global_batch) > 0, "degrees and batches must be positive")
require(world % (tp * pp) == 0, f"--tp {tp} times --pp {pp} does not divide {world} ranks")
dp = world // (tp * pp)
micro_batches, left_over = divmod(args.global_batch, dp * args.micro_batch)
require(
    not left_over,
    f"{dp} replicas times --micro-batch {args.micro_batch} does not divide --global-batch {args.global_batch}",
)
for size, what in (
    (args.heads, "heads"),
    (kv_heads, "key heads"),
    (args.mlp, "MLP features"),
    (args.length if scattered else 0, "tokens"),
):
    require(size % tp == 0, f"--tp {tp} does not divide {size} {what}")
counts = layers_of_stages()
words = -(-args.vocab // (128 * tp)) * 128  # This rank's part of the padded vocabulary.

device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
mesh = dist.init_device_mesh("cuda", (pp, dp, tp), mesh_dim_names=("pp", "dp", "tp"))
pp_group, dp_group, tp_group = mesh.get_all_groups()
stage, dp_rank, tp_rank = mesh.get_coordinate()
first, last = stage == 0, stage == pp - 1
if pp > 1:
    dist.all_reduce(
        torch.zeros(1, device=device), group=pp_group
    )  # Batched sends need a communicator that exists.
    if args.tied:
        ends_group, _ = dist.new_subgroups_by_enumeration([[r, r + world - dp * tp] for r in range(dp * tp)])


def wait(work: dist.Work | None) -> None:
    if work:
        work.wait()


def start_gather(x: Tensor) -> tuple[Tensor, dist.Work | None]:
    if not scattered:
        return x, None
    whole = x.new_empty(len(x) * tp, x.shape[1])
    return whole, dist.all_gather_into_tensor(whole, x.contiguous(), group=tp_group, async_op=True)


def start_sum(x: Tensor) -> tuple[Tensor, dist.Work | None]:
    if not scattered:
        return x, dist.all_reduce(x, group=tp_group, async_op=True) if tp > 1 else None
    part = x.new_empty(len(x) // tp, x.shape[1])
    return part, dist.reduce_scatter_tensor(part, x, group=tp_group, async_op=True)


def gathered_product(x: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return all ranks' rows times the matrix, and those rows. nanotron does its own while the others arrive."""
    whole, work = start_gather(x)
    if not (nanotron and scattered):
        wait(work)
        return whole @ matrix, whole
    product, start, stop = x.new_empty(len(whole), matrix.shape[1]), tp_rank * len(x), (tp_rank + 1) * len(x)
    torch.mm(x, matrix, out=product[start:stop])
    wait(work)
    for rows in (slice(0, start), slice(stop, len(whole))):
        if rows.start < rows.stop:
            torch.mm(whole[rows], matrix, out=product[rows])
    return product, whole


def weight_gradient(weight: Tensor, gradient: Tensor, x: Tensor) -> Tensor | None:
    """Megatron's product adds straight into the running sum."""
    if nanotron:
        return gradient.T @ x
    total = totals[weight]
    torch.addmm(total, gradient.T, x, out_dtype=total.dtype, out=total)
    return None


class Column(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        return gathered_product(x, weight.T)[0]

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        whole, gathering = start_gather(*ctx.saved_tensors)
        of_x, summing = start_sum(gradient @ ctx.weight)
        wait(gathering)
        of_weight = weight_gradient(ctx.weight, gradient, whole)
        wait(summing)
        return of_x, of_weight


class Row(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        y, work = start_sum(x @ weight.T)
        wait(work)
        return y

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        of_x, whole = gathered_product(gradient, ctx.weight)
        return of_x, weight_gradient(ctx.weight, whole, *ctx.saved_tensors)


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        y, work = start_sum(x)
        wait(work)
        return y

    @staticmethod
    def backward(ctx, gradient: Tensor) -> Tensor:
        whole, work = start_gather(gradient)
        wait(work)
        return whole


def locate(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's place in this rank's vocabulary, and whether it is there, as columns."""
    places = tokens[:, None] - tp_rank * words
    return places.clamp(0, words - 1), (places >= 0) & (places < words)


class Loss(torch.autograd.Function):
    """Cross entropy in float32, over a vocabulary that is split among the ranks."""

    @staticmethod
    def forward(ctx, logits: Tensor, labels: Tensor) -> Tensor:
        scores, (places, here) = logits.float(), locate(labels)
        top = scores.amax(1, keepdim=True)
        dist.all_reduce(top, dist.ReduceOp.MAX, tp_group)
        scores = scores - top if nanotron else scores.sub_(top)
        chosen = scores.gather(1, places) * here
        dist.all_reduce(chosen, group=tp_group)
        total = scores.exp_().sum(1, keepdim=True)
        dist.all_reduce(total, group=tp_group)
        ctx.save_for_backward(scores.div_(total), places, here)
        return total.log() - chosen

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, None]:
        chances, places, here = ctx.saved_tensors
        return chances.scatter_add_(1, places, -here.float()).mul_(gradient), None


def matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns, dtype=torch.bfloat16).normal_(std=0.02))


def norm() -> nn.Module:
    return (nn.RMSNorm if llama else nn.LayerNorm)(args.hidden, eps=1e-5, dtype=torch.bfloat16)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From [length, batch, heads, width] to rows."""
    if args.attention == "unfused":
        # Megatron scales and masks inside its softmax kernel. Eager PyTorch cannot, so the mask is left out.
        q, k, v = (t.flatten(1, 2).transpose(0, 1) for t in (q * head_width**-0.5, k, v))
        mixed = (F.dropout(torch.bmm(q, k.mT).softmax(-1), dropout) @ v).transpose(0, 1)
    else:
        q, k, v = (t.permute(1, 2, 0, 3) for t in (q, k, v))
        mixed = F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=kv_heads < args.heads
        )
        mixed = mixed.permute(2, 0, 1, 3)
    return mixed.reshape(-1, args.hidden // tp)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = norm(), norm()
        self.qkv = matrix((args.heads + 2 * kv_heads) * head_width // tp, args.hidden)
        self.out = matrix(args.hidden, args.hidden // tp)
        self.up = matrix((2 if llama else 1) * args.mlp // tp, args.hidden)
        self.down = matrix(args.hidden, args.mlp // tp)

    def forward(self, x: Tensor) -> Tensor:
        qkv = Column.apply(self.norm1(x), self.qkv).view(args.length, args.micro_batch, -1, head_width)
        q, k, v = qkv.split([args.heads // tp, kv_heads // tp, kv_heads // tp], 2)
        q, k = (torch.addcmul(t * cos, t.roll(head_width // 2, -1), sin) if llama else t for t in (q, k))
        v = v.contiguous() if llama else v  # So that the packed tensor is freed, once q and k are rotated.
        del qkv
        mixed = (
            checkpoint(attend, q, k, v, use_reentrant=True)
            if args.checkpointing == "attention"
            else attend(q, k, v)
        )
        x = x + F.dropout(Row.apply(mixed, self.out), dropout)
        wide = Column.apply(self.norm2(x), self.up)
        if llama:
            gate, value = wide.chunk(2, 1)
        wide = F.silu(gate) * value if llama else F.gelu(wide, approximate="tanh")
        return x + F.dropout(Row.apply(wide, self.down), dropout)


class Stage(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = matrix(words, args.hidden) if first or (last and args.tied) else None
        self.positions = (
            matrix(args.length // (tp if scattered else 1), args.hidden) if first and not llama else None
        )
        self.layers = nn.ModuleList(Layer() for _ in range(counts[stage]))
        if last:
            self.norm, self.head = norm(), self.embedding if args.tied else matrix(words, args.hidden)

    def forward(self, x: Tensor | None, tokens: Tensor, labels: Tensor) -> Tensor:
        if first:
            places, here = locate(tokens)
            x = Sum.apply(F.embedding(places[:, 0], self.embedding) * here)
            if not llama:
                x = F.dropout(x + self.positions.repeat_interleave(args.micro_batch, 0), dropout)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True) if args.checkpointing == "full" else layer(x)
        if last:
            return Loss.apply(Column.apply(self.norm(x), self.head), labels).mean() / (micro_batches * dp)
        return x


with device:
    model = Stage()
    angles = torch.outer(torch.arange(args.length), 1e4 ** -(torch.arange(0, head_width, 2) / head_width))[
        :, None, None
    ]
    cos, sin = (
        torch.cat(halves, -1).bfloat16() for halves in ([angles.cos()] * 2, [-angles.sin(), angles.sin()])
    )

# The weights, and the sums of their gradients, are views of two flat buffers. The norms come first.
parameters = sorted(model.parameters(), key=Tensor.dim)
sizes = [p.numel() for p in parameters]
norm_size = sum(p.numel() for p in parameters if p.dim() == 1)
sizes.append(-sum(sizes) % dp)
weights = torch.cat([p.detach().flatten() for p in parameters] + [cos.new_zeros(sizes[-1])])
for p, view in zip(parameters, weights.split(sizes)):
    p.data = view.view_as(p)
torch.cuda.empty_cache()
gradients = torch.zeros_like(weights, dtype=getattr(torch, args.gradients))
totals = {p: view.view_as(p) for p, view in zip(parameters, gradients.split(sizes))}
shards = dp if args.zero else 1
my_weights, my_gradients = (flat.chunk(shards)[dp_rank % shards] for flat in (weights, gradients))
masters = my_weights.float()
optimizer = torch.optim.AdamW([masters], lr=3e-4, betas=(0.9, 0.95), fused=True)

# Without ZeRO, nanotron uses DDP: gradients pass through 16-bit buckets, and are sent during the last backward pass.
overlapped = nanotron and dp > 1 and not args.zero
buckets = dict(zip(parameters, torch.empty_like(weights).split(sizes))) if overlapped else {}
sending: list[dist.Work] = []


def send_gradient(p: Tensor) -> None:
    totals[p].add_(buckets[p].view_as(p).copy_(p.grad))
    p.grad = None
    sending.append(dist.all_reduce(totals[p], group=dp_group, async_op=True))


def exchange(direction: int, outgoing: Tensor | None = None, receive: bool = True) -> Tensor | None:
    """Send to the next (1) or previous (-1) stage, if there is one, and receive from it."""
    if not 0 <= stage + direction < pp:
        return None
    peer, rows = (
        dist.get_rank() + direction * dp * tp,
        args.length * args.micro_batch // (tp if scattered else 1),
    )
    incoming = weights.new_empty(rows, args.hidden) if receive else None
    operations = [
        dist.P2POp(op, t.detach(), peer, pp_group)
        for op, t in ((dist.isend, outgoing), (dist.irecv, incoming))
        if t is not None
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return incoming


in_flight: deque[tuple[Tensor | None, Tensor]] = deque()


def forward(x: Tensor | None) -> Tensor:
    tokens, labels = torch.randint(args.vocab, (2, args.length * args.micro_batch), device=device)
    in_flight.append((x, model(None if first else x.requires_grad_(), tokens, labels)))
    return in_flight[-1][1]


def backward(gradient: Tensor | None, is_final: bool) -> Tensor | None:
    x, y = in_flight.popleft()
    hooks = (
        [p.register_post_accumulate_grad_hook(send_gradient) for p in parameters]
        if overlapped and is_final
        else []
    )
    y.backward(gradient)
    for hook in hooks:
        hook.remove()
    for p in parameters:
        if p.grad is not None:
            totals[p].add_(p.grad)
            p.grad = None
    return None if first else x.grad


def one_forward_one_backward() -> None:
    ahead = min(pp - stage - 1, micro_batches)
    for _ in range(ahead):
        exchange(1, forward(exchange(-1)), receive=False)
    steady = micro_batches - ahead
    x = exchange(-1) if steady else None
    for i in range(1, steady + 1):
        x = exchange(-1, backward(exchange(1, forward(x)), i == micro_batches), receive=i < steady)
    for i in range(1, ahead + 1):
        exchange(-1, backward(exchange(1), i == ahead), receive=False)


def update() -> None:
    while sending:
        sending.pop().wait()
    if scattered:
        dist.all_reduce(gradients[:norm_size], group=tp_group)
    if args.tied and pp > 1 and (first or last):
        dist.all_reduce(totals[model.embedding], group=ends_group)
    if shards > 1 and not nanotron:
        dist.reduce_scatter_tensor(my_gradients, gradients, group=dp_group)
    elif dp > 1 and not overlapped:
        dist.all_reduce(gradients, group=dp_group)
    masters.grad = my_gradients.float()
    square = masters.grad.norm().square() * shards / dp
    dist.all_reduce(square)
    masters.grad.mul_(square.rsqrt().clamp(max=1.0))
    optimizer.step()
    masters.grad = None
    my_weights.copy_(masters)
    if shards > 1:
        dist.all_gather_into_tensor(weights, my_weights, group=dp_group)
    gradients.zero_()


with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if args.attention == "cudnn" else SDPBackend.FLASH_ATTENTION):
    for _ in range(args.iterations):
        one_forward_one_backward()
        update()
dist.destroy_process_group()
