"""What the clock does with each CUDA operator."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._protocol.work import Traffic, Work
from .. import native, operators
from ..operators import Arguments, Run, Signature
from . import attention, clock, packing, products, traffic
from .call import Call, allows_tf32

Rule = Callable[[Call], Work]

#: Past this many sets of shapes, they are described afresh.
_MAX_REMEMBERED = 1 << 16
#: The nodes that accumulate gradients have no forward operator, and the highest number.
_NO_NODE = (1 << 31) - 1
#: `Launched::BesideArithmetic` of the vgpu crate.
_BESIDE_ARITHMETIC = 2


class _Entry(NamedTuple):
    """How an operator's work is described."""

    rule: Rule
    #: Whether the kernel may do far more than the rule says.
    is_lower_bound: bool = False
    depends_on_tf32: bool = False
    #: For its own kernels, if an operator within it has done the arithmetic that `rule` describes.
    preparation: _Entry | None = None

    def may_be_tf32(self, arguments: Arguments) -> bool:
        return self.depends_on_tf32 and getattr(arguments.get(0), "itemsize", 4) >= 4

    def may_be_packed(self) -> bool:
        return self.rule in (products.matmul, products.grouped_matmul) and packing.is_in_use()


_BY_BYTES = _Entry(partial(traffic.through, "contiguous"), is_lower_bound=True)
_PACKED = _Entry(products.packed_matmul, preparation=_Entry(products.unpacking))
#: The first pattern that is the whole of an operator's name decides, with no `_` at either end.
_ATEN = {
    r"(add)?(b?mm|mv)(_activation)?|baddbmm|int_mm|scaled_mm(_v2)?": _Entry(products.matmul, False, True),
    r"(scaled_)?grouped_mm(_v2)?": _Entry(products.grouped_matmul),
    r"weight_int[48]pack_mm": _PACKED,
    r"cudnn_convolution.*|conv_depthwise[23]d|slow_conv2d_forward|convolution_backward": _Entry(
        products.convolution, False, True
    ),
    r"cudnn_rnn(_backward)?": _Entry(products.recurrent, True, True),
    r"(scaled_dot_product_)?(flash|efficient|cudnn)_attention.*": _Entry(attention.fused),
    r"(log_|masked_)?softmax(_backward(_data)?)?": _Entry(traffic.softmax),
    r"(cudnn|native)_batch_norm(_legit|_backward)?": _Entry(traffic.batch_norm),
    r"native_group_norm(_backward)?": _Entry(traffic.group_norm),
    r"(native_layer|fused_rms)_norm(_backward)?": _Entry(traffic.layer_norm),
    r".*(batch|layer|group|rms|weight)_norm.*": _Entry(partial(traffic.through, "normalization")),
    r".*(pool.*backward|upsample_.*(linear|cubic)).*": _Entry(partial(traffic.through, "irregular")),
    r".*(pool|upsample|grid_sampler|im2col|col2im).*": _Entry(partial(traffic.through, "window")),
    r"(nan)?sum|mean|prod|a?m(in|ax)|aminmax|arg(min|max)|(var|std)(_mean)?|any|all|v?dot|count_nonzero"
    r"|(linalg_vector_)?norm|nonzero|cum(sum|prod)": _Entry(traffic.reduction),
    r"sort|topk": _Entry(partial(traffic.through, "sort"), is_lower_bound=True),
    r"linalg_(svd|eigh?|qr)|geqrf": _Entry(products.factorization, is_lower_bound=True),
    r"index(_select)?|gather|take": _Entry(traffic.gather),
    r"index_.*|scatter.*|put|embedding_dense_backward|nll_loss.*": _Entry(traffic.scatter),
    r"(amp_)?foreach_.*|fused_(adam|sgd|adagrad).*": _Entry(traffic.lists),
    r"cat|chunk_cat|split_with_sizes_copy|flip|roll|tri[lu]|.*pad.*": _Entry(
        partial(traffic.through, "strided")
    ),
    r".*(linalg|fft|dist|conv(?!ert)|ctc|sort|kthvalue|median|mode|unique|histc|bincount|multinomial|randperm"
    r"|embedding_bag|cholesky|solve|geqrf|ormqr|sparse|mm|attention|transformer).*": _BY_BYTES,
    r".*": _Entry(traffic.elementwise),
}
#: By the operator's full name.
_EXTENSIONS: dict[str, _Entry] = {
    "bitsandbytes::dequantize_4bit": _Entry(products.dequantization),
    "bitsandbytes::gemv_4bit": _PACKED,
    "bitsandbytes::gemm_4bit": _PACKED,
    "bitsandbytes::int8_linear_matmul": _PACKED,
    "bitsandbytes::int8_vectorwise_quant": _Entry(partial(traffic.through, "normalization")),
    "bitsandbytes::int8_mm_dequant": _Entry(partial(traffic.through, "strided")),
    "bitsandbytes::optimizer_update_8bit_blockwise": _Entry(partial(traffic.through, "lists")),
}
_described: dict[Hashable, int] = {}

_enter = native.vgpu_enter_operator
_leave = native.vgpu_leave_operator
_time = native.vgpu_time_operator
_C: Any = torch._C
_backward_node, _next_node_number = _C._current_autograd_node, _C._autograd._get_sequence_nr
#: Numbers such as a learning rate change at every step. A time depends only on whether one is zero.
_VARYING = {float, complex, torch.Generator}
#: `isinstance` is slow to say that these are no tensors.
_PLAIN = {int, bool, float, list, tuple, type(None)}


def timed(run: Run, describe: Callable[[Any], int]) -> Any:
    """Call `run`. If it launches anything, `describe` gets its result and says what that was."""
    _enter()
    try:
        result = run()
    finally:
        has_launched = _leave()
    if has_launched:
        _queue(describe(result))
    return result


def launch(
    name: str, work: Work, is_lower_bound: bool = False, times: int = 1, writes_anywhere: bool = False
) -> None:
    """Put a kernel on the current stream that does `work` so many times."""
    stream = ctypes.c_void_p(_C._cuda_getCurrentRawStream(_C._cuda_getDevice()))
    if writes_anywhere:
        # The virtual GPU takes it for any extension's kernel, and a graph in capture counts it.
        run = partial(native.library.cuLaunchKernel, None, 1, 1, 1, 1, 1, 1, 0, stream, None, None)
    else:
        run = partial(native.vgpu_launch, stream)
    kernel = name, work, is_lower_bound, times
    timed(run, lambda _: remembered(kernel, partial(clock.describe, *kernel)))


def on_operator(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """`timed`, written out: this runs for every operator, and the probe reads each frame on the stack."""
    _enter()
    try:
        result = run()
    finally:
        launched = _leave()
    if launched:
        entry = _entry(signature)
        key = shapes(
            arguments.values(), (signature, launched, entry.may_be_tf32(arguments) and allows_tf32())
        )
        if entry.may_be_packed():
            key += tuple(map(packing.of, arguments.values()))
        number = _described.get(key)
        if number is None:
            call = Call(signature, arguments, result)
            number = remembered(key, partial(_describe, entry, call, launched == _BESIDE_ARITHMETIC))
        _queue(number)
    return result


def routine(signature: Signature, arguments: Arguments) -> list[int | str] | None:
    """A call is timed as the last with its shapes, unless a setting or its storage has a say."""
    entry = _entry(signature)
    return None if entry.may_be_tf32(arguments) or entry.may_be_packed() else []


@operators.hide_from_dynamo
def _queue(number: int) -> None:
    node = _backward_node()
    if node is None:
        _time(number, _next_node_number(), 0)
    else:
        _time(number, min(node._sequence_nr() + 1, _NO_NODE), 1)


#: The virtual GPU calls it in a backward pass.
queue_from_rust = ctypes.CFUNCTYPE(None, ctypes.c_uint32)(_queue)


def remembered(key: Hashable, describe: Callable[[], int]) -> int:
    if key not in _described:
        if len(_described) == _MAX_REMEMBERED:
            _described.clear()
        _described[key] = describe()
    return _described[key]


def _describe(entry: _Entry, call: Call, has_arithmetic_within: bool) -> int:
    try:
        work = entry.rule(call)
        if has_arithmetic_within and not isinstance(work, Traffic):
            return _describe(entry.preparation or _BY_BYTES, call, has_arithmetic_within=False)
        return clock.describe(call.name, work, entry.is_lower_bound)
    except Exception as error:
        # The fault is vramscope's, and costs only a time. So the program goes on, and the report names it.
        name = f"{call.name} (vramscope's rule for it raised {type(error).__name__})"
        return clock.describe(name, _BY_BYTES.rule(call), is_lower_bound=True)


def shapes(values: Iterable[Any], found: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """`found`, and all about these arguments that can change a kernel's time."""
    for value in values:
        kind = type(value)
        if kind is Tensor or (kind not in _PLAIN and isinstance(value, Tensor)):
            found += value.shape, value.stride(), value.dtype, value.is_cuda
        elif kind is list or kind is tuple:
            are_sizes = not value or type(value[0]) is int
            found += (tuple(value if are_sizes else [shapes((each,), ()) for each in value]),)
        else:
            found += (not value if kind in _VARYING else value,)
    return found


@functools.cache
def _entry(signature: Signature) -> _Entry:
    if signature.namespace != "aten":
        return _EXTENSIONS.get(f"{signature.namespace}::{signature.name}", _BY_BYTES)
    return next(each for pattern, each in _ATEN.items() if re.fullmatch(pattern, signature.name.strip("_")))
