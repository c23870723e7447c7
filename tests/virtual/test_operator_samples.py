"""Results against the CPU's, on the samples that PyTorch tests its own operators with."""

import itertools

import pytest
import torch
from comparing import differences
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLES = 4
PLACES = itertools.count()
#: The results of these are arbitrary by definition, or their samples suit only one device.
LEFT_OUT = (
    *("empty", "new_empty", "resize", "rand", "multinomial", "geometric", "nn.functional.fractional"),
    *("jiterator", "tensor_split", "linalg.lstsq"),
)
#: CUDA's results have other shapes, CUDA lacks the operator, or the virtual GPU does.
NOT_ALIKE = (
    *("native_batch_norm", "_native_batch_norm_legit"),
    *("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu", "nn.functional.grid_sample"),
)


def on_device(arguments):
    def move(tensor):
        # The whole storage, since some operators look beyond a view.
        storage = tensor.new_empty(0).set_(tensor.untyped_storage()).cuda()
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    args, kwargs = tree_map_only(torch.Tensor, move, arguments)
    return args, {**kwargs, "device": "cuda"} if "device" in kwargs else kwargs


def exact(result):
    """The dense integers and booleans of a result."""
    leaves = [torch.as_tensor(leaf) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor | int)]
    whole = [leaf for leaf in leaves if not (leaf.is_floating_point() or leaf.is_complex())]
    return [leaf for leaf in whole if leaf.layout is torch.strided]


def judge(op, dtype, flagged):
    """Yields `equal`, `flagged`, `wrong` or the error, for each sample that has an exact result."""
    # `op.sample_inputs` would walk the stack for each sample, which takes most of the time.
    torch.manual_seed(0)
    for sample in itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), SAMPLES):
        arguments = (sample.input, *sample.args), sample.kwargs
        if any(getattr(leaf, "layout", torch.strided) != torch.strided for leaf in tree_leaves(arguments)):
            continue
        args, kwargs = on_device(arguments)
        if not (expected := [each.tolist() for each in exact(op(*arguments[0], **arguments[1]))]):
            continue
        # A place is flagged only once, so each sample is given a place of its own.
        place = compile(
            "[each.tolist() for each in exact(op(*args, **kwargs))]", f"sample {next(PLACES)}", "eval"
        )
        flagged()
        try:
            got = eval(place, {"exact": exact, "op": op, "args": args, "kwargs": kwargs})
        except Exception as error:
            yield repr(error)[:200]
        else:
            yield "flagged" if "unknown_value" in flagged() else "equal" if got == expected else "wrong"


def test_every_operator_gives_the_cpus_integers(flagged):
    from torch.testing._internal.common_methods_invocations import op_db

    outcomes = {}
    for op, dtype in itertools.product(op_db, (torch.int64, torch.bool, torch.float32)):
        is_supported = op.supports_dtype(dtype, "cpu") and op.supports_dtype(dtype, "cuda")
        if is_supported and not op.name.startswith(LEFT_OUT):
            outcomes.setdefault(op.full_name, set()).update(judge(op, dtype, flagged))

    others = {name: found - {"equal"} for name, found in outcomes.items() if found - {"equal"}}
    assert all(found == {"flagged"} for found in others.values()), others
    assert len(others) <= 2, others
    assert sum(found == {"equal"} for found in outcomes.values()) >= 300


def check_known_values(op):
    """Yields what is wrong with an operator's results, or with its arguments afterwards."""
    torch.manual_seed(0)
    for sample in itertools.islice(op.sample_inputs_func(op, "cpu", torch.float32, False), SAMPLES):
        arguments = (sample.input, *sample.args), sample.kwargs
        if any(getattr(leaf, "layout", torch.strided) != torch.strided for leaf in tree_leaves(arguments)):
            continue
        args, kwargs = on_device(arguments)
        expected = op(*arguments[0], **arguments[1]), arguments[0]
        try:
            yield from differences((op(*args, **kwargs), args), expected)
        except Exception as error:
            yield repr(error)[:200]


def test_no_operator_fails_or_leaves_a_wrong_float_that_counts_as_known(failed_rules):
    from torch.testing._internal.common_methods_invocations import op_db

    supported = [op for op in op_db if all(op.supports_dtype(torch.float32, on) for on in ("cpu", "cuda"))]
    faults = {
        op.full_name: found
        for op in supported
        if not op.name.startswith(LEFT_OUT + NOT_ALIKE) and (found := set(check_known_values(op)))
    }
    assert len(supported) > 600
    assert not faults, "\n".join(map(str, faults.items()))
    assert not failed_rules
