"""PyTorch's own samples of its modules: each runs, has the CPU's shapes, and holds no wrong known value."""

import copy
import itertools

import pytest
import torch
from comparing import differences
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLES = 8


def passes(module, inputs):
    """Everything that a forward pass leaves behind. In training, a backward pass follows it."""
    with torch.set_grad_enabled(module.training):
        outputs = tree_leaves(module(*inputs[0], **inputs[1]))
    if losses := [each.sum() for each in outputs if getattr(each, "requires_grad", False)]:
        sum(losses).backward()
    return [outputs, list(module.buffers()), inputs]


def judge(info, training):
    torch.manual_seed(0)
    samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=False, training=training)
    for sample in itertools.islice(samples, SAMPLES):
        made, given = sample.constructor_input, sample.forward_input
        if given is None:
            continue
        module = info.module_cls(*made.args, **made.kwargs).float().train(training)
        inputs = given.args, given.kwargs
        twin, moved = copy.deepcopy(module).cuda(), tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs)
        expected = passes(module, inputs)
        try:
            yield from differences(passes(twin, moved), expected)
        except Exception as error:
            yield repr(error)[:200]


def test_every_module_runs_and_holds_no_wrong_value(failed_rules):
    from torch.testing._internal.common_modules import module_db

    faults = {
        (info.name, training): found
        for info, training in itertools.product(module_db, (True, False))
        if (found := set(judge(info, training)))
    }
    assert len(module_db) > 100
    assert not faults, "\n".join(map(str, faults.items()))
    assert not failed_rules
