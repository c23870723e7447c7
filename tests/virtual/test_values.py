import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

#: Each takes two integer matrices of one shape, and may change the first.
PROGRAMS = [
    lambda a, b: a * 3 - b // 2 % 5,
    lambda a, b: (a > b) | (a == 2) & ~(b != 1),
    lambda a, b: torch.where(a > 0, a, -7).prod(1),
    lambda a, b: a.t().cumsum(0).flip(1),
    lambda a, b: a[b > 0],
    lambda a, b: a.masked_fill_(b < 0, 9),
    lambda a, b: a.masked_select(a != b),
    lambda a, b: a[:, ::2].add_(1),
    lambda a, b: a.index_put_((b > 1,), torch.tensor(4)),
    lambda a, b: a.scatter_add(1, b.abs() % a.shape[1], b),
    lambda a, b: torch.cat([a, b], 1).sort(stable=True).indices,
    lambda a, b: torch.stack(a.unique(return_counts=True)),
    lambda a, b: a.flatten().unique_consecutive(),
    lambda a, b: a.abs().flatten().bincount(),
    lambda a, b: a.flatten().repeat_interleave(b.flatten().abs()),
    lambda a, b: torch.nn.functional.one_hot(a.abs()),
    lambda a, b: torch.isin(a, b).tril(),
    lambda a, b: torch.nonzero(a, out=b.new_empty(0)),
    lambda a, b: torch.add(a, b, out=a),
    lambda a, b: (a / 3 + 0.1).round().long(),
    lambda a, b: 2 - a.clamp(-1, 2).remainder(2.5),
    lambda a, b: torch.linspace(0, 1, 5, device=a.device) * a.max(),
    lambda a, b: torch.empty_like(a).copy_(b)[0],
    lambda a, b: a.to(torch.uint8) + 300,
]


@pytest.mark.parametrize("index", range(len(PROGRAMS)))
def test_integers_and_booleans_equal_the_cpus(index, flagged):
    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 1000))
    def check(rows, columns, seed):
        pair = torch.randint(-3, 4, (2, rows, columns), generator=torch.Generator().manual_seed(seed))
        on_device = pair.cuda()
        got, expected = PROGRAMS[index](*on_device), PROGRAMS[index](*pair)
        assert (got.dtype, got.tolist(), on_device.tolist()) == (
            expected.dtype,
            expected.tolist(),
            pair.tolist(),
        )

    check()
    assert not flagged()


def unknown(*shape):
    return torch.empty(shape, device="cuda")


def test_a_fresh_allocation_never_shows_what_it_held(flagged):
    address = torch.full((64,), 7, device="cuda").data_ptr()
    again = torch.empty(64, dtype=torch.int64, device="cuda")
    assert (again.data_ptr(), again.tolist(), flagged()) == (address, [0] * 64, {"unknown_value"})


def test_a_write_spoils_only_the_bytes_that_it_touches(flagged):
    grid = torch.ones(3, 4, device="cuda")
    grid[:, 1] = unknown(3)
    assert (grid[:, 2].sum().item(), flagged()) == (3, set())
    grid[1].sum().item()
    assert flagged() == {"unknown_float"}


def test_a_loss_is_finite_and_gets_only_a_note(flagged):
    loss = torch.nn.Linear(8, 8).cuda()(torch.ones(8, device="cuda")).sum()
    assert math.isfinite(loss.item())
    assert flagged() == {"unknown_float"}
    assert torch.isfinite(loss) and not loss.isnan() and torch.isfinite(unknown(1 << 24)).all()  # noqa: PT018
    assert flagged() == {"unknown_value"}


def test_an_unknown_mask_selects_everything_and_is_flagged(flagged):
    values = unknown(1000)
    assert (values[values > 0.5].shape, flagged()) == ((1000,), {"unknown_value"})
    assert (unknown(50).unique().shape, flagged()) == ((50,), {"unknown_value"})
    assert (unknown(1 << 24).nonzero().shape, flagged()) == ((1 << 24, 1), {"unknown_value"})


def test_what_follows_from_a_placeholder_is_flagged_too(flagged):
    choice = unknown(4, 100).argmax(-1)
    assert not flagged()
    assert (0 < (choice + 1).max().item() <= 100, flagged()) == (True, {"unknown_value"})


def test_experts_are_evenly_loaded():
    experts = unknown(64, 16).softmax(-1).topk(2).indices
    assert experts.flatten().bincount().tolist() == experts.int().histc(16, 0, 15).tolist() == [8] * 16


def test_random_integers_are_in_range_and_spare_the_programs_generator():
    before = torch.get_rng_state()
    drawn = torch.randint(5, 9, (1000,), device="cuda")
    assert set(drawn.tolist()) == {5, 6, 7, 8}
    assert sorted(torch.randperm(20, device="cuda").tolist()) == list(range(20))
    assert torch.equal(before, torch.get_rng_state())


def test_a_gradient_scaler_takes_its_steps():
    model, scaler = torch.nn.Linear(8, 8).cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        scaler.scale(model(unknown(8)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[model.weight]["step"] == 3


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}], ids=str)
def test_generate_runs_to_its_full_length(options):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=768, vocab_size=1000, bos_token_id=0, eos_token_id=0)
    prompt = torch.ones(2, 5, dtype=torch.int64, device="cuda")
    model = transformers.GPT2LMHeadModel(config).cuda().eval()
    assert model.generate(prompt, max_new_tokens=12, pad_token_id=0, **options).shape == (2, 17)


def test_only_a_padded_mask_takes_the_masked_path(monkeypatch, flagged):
    import transformers

    masks, attention = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*args, attn_mask=None, **kwargs):
        masks.append(attn_mask is not None)
        return attention(*args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    config = transformers.LlamaConfig(num_hidden_layers=1, hidden_size=256, vocab_size=100)
    model, ids = transformers.LlamaModel(config).cuda(), torch.ones(2, 4096, dtype=torch.int64, device="cuda")
    model(ids, attention_mask=ids)
    model(ids, attention_mask=ids.triu(5))
    assert (masks, flagged() - {"estimated"}) == ([False, True], set())


ROUTERS = {
    "argmax": lambda scores: [scores.argmax(-1) == expert for expert in range(8)],
    "max": lambda scores: torch.nn.functional.one_hot(scores.softmax(-1).max(-1).indices, 8).t(),
    "noisy top 2": lambda scores: (
        torch.zeros_like(scores).scatter(1, (scores + torch.randn_like(scores)).topk(2).indices, 1).t()
    ),
    "argsort": lambda scores: [scores.argsort(descending=True)[:, 0] == expert for expert in range(8)],
    "sampled": lambda scores: [scores.softmax(-1).multinomial(1) == expert for expert in range(8)],
    "gates": lambda scores: (
        torch.zeros_like(scores).scatter(1, *reversed(scores.softmax(-1).topk(2))).t() > 0
    ),
}


@pytest.mark.parametrize("router", ROUTERS)
def test_a_hand_written_router_loads_its_experts_evenly(router):
    loads = {len(mask.nonzero()) for mask in ROUTERS[router](unknown(64, 8).requires_grad_())}
    assert loads == {16 if router in ("noisy top 2", "gates") else 8}


def test_a_number_may_be_the_first_operand(flagged):
    values = torch.arange(1, 4).cuda()
    for work in (
        torch.pow,
        torch.isin,
        torch.remainder,
        torch.xlogy,
        torch.float_power,
        torch.bitwise_left_shift,
    ):
        assert work(2, values).tolist() == work(2, values.cpu()).tolist(), work
    assert not flagged()


def test_a_number_may_be_searched_for(flagged):
    edges = torch.tensor([0.1, 0.5, 0.9], device="cuda")
    found = torch.searchsorted(edges, 0.6), torch.bucketize(0.5, edges, right=True), torch.bucketize(1, edges)
    assert ([each.item() for each in found], flagged()) == ([2, 2, 3], set())


def test_a_sparse_gradient_has_a_row_for_each_distinct_index(flagged):
    embedding = torch.nn.Embedding(100, 8, sparse=True).cuda()
    embedding(torch.tensor([5, 2, 2, 1], device="cuda")).sum().backward()
    gradient = embedding.weight.grad.coalesce()
    assert (gradient.indices().tolist(), gradient.values().shape, flagged()) == ([[1, 2, 5]], (3, 8), set())


def test_a_mask_that_is_broadcast_over_a_large_tensor_selects_what_it_should(flagged):
    hidden = torch.empty(4, 2048, 4096, device="cuda", requires_grad=True)
    mask = (torch.arange(2048) < 100).cuda()[None, :, None].expand_as(hidden)
    features = torch.empty(400, 4096, device="cuda", requires_grad=True)
    assert hidden[mask].numel() == features.numel()
    hidden.masked_scatter(mask, features).sum().backward()
    assert not flagged()


@pytest.mark.filterwarnings("ignore")
def test_nested_and_sparse_tensors_have_the_cpus_shapes():
    def results(device):
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        encoder, eye = torch.nn.TransformerEncoder(layer, 1).to(device).eval(), torch.eye(8).to(device)
        padding = (torch.arange(10)[None] >= torch.tensor([[3], [9]])).to(device)
        with torch.no_grad():
            encoded = encoder(torch.randn(2, 10, 16).to(device), src_key_padding_mask=padding)
        rows = [eye[:3], eye[:5]]
        nested = [torch.nested.nested_tensor(rows, layout=each) for each in (torch.strided, torch.jagged)]
        sparse = [eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_csc(), eye.to_sparse_bsr((2, 2))]
        return (
            encoded.shape,
            [(each * 2).to_padded_tensor(0).shape for each in nested],
            [((each * 2)._nnz(), each.cpu().values().shape) for each in sparse],
        )

    assert results("cuda") == results("cpu")


def test_a_cuda_tensor_over_pinned_memory_shares_its_values(flagged):
    class Shared:
        def __init__(self, host):
            layout = {"shape": tuple(host.shape), "typestr": "<i8", "data": (host.data_ptr(), False)}
            self.__cuda_array_interface__ = {**layout, "version": 2}

    host = torch.arange(6).pin_memory()
    device = torch.as_tensor(Shared(host), device="cuda")
    assert (device.is_cuda, device.data_ptr()) == (True, host.data_ptr())
    host[0] = 10
    device[1::2] += 1
    assert ((device * 2).sum().item(), host.tolist(), flagged()) == (56, [10, 2, 2, 4, 4, 6], set())
    device.copy_(unknown(6))
    assert flagged() == {"unknown_value"}


def test_a_tensor_that_is_broadcast_may_be_filled():
    assert torch.zeros(2, 1, device="cuda").expand(2, 3).fill_(4).tolist() == [[4] * 3] * 2


@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norms_statistics_are_the_cpus_or_are_flagged(affine, cudnn, flagged):
    norm, batch = torch.nn.BatchNorm2d(4, affine=affine), torch.randn(8, 4, 2, 2) * 10
    twin = copy.deepcopy(norm).cuda()
    with torch.backends.cudnn.flags(enabled=cudnn):
        norm(batch), twin(batch.cuda())
    # Each case reads from a place of its own, since a place is flagged only once.
    got = eval(compile("twin.running_var.tolist()", f"{affine} {cudnn}", "eval"))
    assert ("unknown_float" in flagged()) if affine else got == pytest.approx(norm.running_var.tolist())


def test_a_mask_of_ones_that_is_too_large_for_values_still_adds_up():
    made_here = torch.ones(20, 480_000, dtype=torch.int64, device="cuda")
    moved = torch.ones(20, 480_000, dtype=torch.int32).cuda()
    assert made_here.sum(-1).tolist() == moved.cumsum(-1)[:, -1].tolist() == [480_000] * 20
    moved[:, 100:] = 0
    assert moved.sum(-1).tolist() != [480_000] * 20


def test_what_deterministic_mode_fills_a_temporary_with_is_not_its_value():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        _, counts = torch.tensor([0.0, 0, 1], device="cuda").unique(return_counts=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert counts.tolist() == [2, 1]
