"""Recurrent networks, linear algebra, FFTs, and compiled kernels."""

import ctypes

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

MIB = 1 << 20


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(64, 128, 2, dropout=0.1, bidirectional=True),
        lambda: nn.LSTM(64, 128, 2, proj_size=32),
        lambda: nn.GRU(64, 128, 3),
        lambda: nn.RNN(64, 128),
    ],
)
def test_a_recurrent_network_takes_cudnns_path_with_its_weights_in_one_block(make):
    network = make().cuda()
    (storage,) = {weight.untyped_storage() for weight in network.parameters()}
    assert storage.nbytes() == sum(weight.nbytes for weight in network.parameters())
    before = torch.cuda.memory_allocated()
    output, _ = network(torch.empty(100, 32, 64, device="cuda"))
    assert type(output.grad_fn).__name__ == "CudnnRnnBackward0"
    assert torch.cuda.memory_allocated() - before > 2 * output.nbytes
    output.sum().backward()


@pytest.mark.parametrize("shape", [(600, 600), (4, 20, 20)])
@pytest.mark.parametrize("name", ["svd", "qr", "inv", "cholesky", "eigh", "det", "lu_factor", "pinv"])
def test_linear_algebra_gives_the_shapes_that_the_cpu_gives(name, shape):
    def shapes(device):
        result = getattr(torch.linalg, name)(torch.eye(shape[-1], device=device).expand(shape).contiguous())
        return [each.shape for each in (result if isinstance(result, tuple) else [result])]

    assert shapes("cuda") == shapes("cpu")


def test_an_fft_allocates_its_result():
    signal = torch.empty(64, 1 << 16, device="cuda")
    before = torch.cuda.memory_allocated()
    spectrum = torch.fft.fft(signal)
    assert torch.cuda.memory_allocated() - before == spectrum.nbytes == 32 * MIB


def test_a_compiled_function_fuses_its_temporaries_and_what_it_writes_is_flagged(flagged):
    def chain(values):
        return (values.sin() * values.cos() + values.exp()).sum()

    values, compiled = torch.empty(1 << 24, device="cuda"), torch.compile(chain)
    compiled(values)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    compiled(values)
    assert torch.cuda.max_memory_allocated() - before < MIB

    counts = torch.zeros(8, dtype=torch.int64, device="cuda")
    torch.compile(lambda each: each.add_(1))(counts)
    flagged()
    counts.tolist()
    assert flagged() == {"unknown_value"}


@pytest.mark.filterwarnings("error:.*global hooks")
def test_a_compiled_module_is_not_warned_of_hooks_that_the_program_never_added():
    layer = torch.nn.Linear(8, 4, device="cuda")
    torch.optim.SGD(layer.parameters()).step()
    assert torch.compile(layer, backend="eager")(torch.ones(8, device="cuda")).shape == (4,)


def test_a_read_during_capture_fails_as_on_a_real_card():
    stream, value = torch.cuda.Stream(), torch.ones(1, device="cuda")
    runtime = ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_void_p(stream.cuda_stream)
    with torch.cuda.stream(stream):
        runtime.cudaStreamBeginCapture(handle, 0)
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            value.item()
    assert runtime.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p())) == 901
    runtime.cudaGetLastError()


def test_a_triton_kernel_is_tuned_and_launched_and_what_it_writes_is_flagged(flagged):
    @triton.autotune([triton.Config({"block": size}) for size in (64, 128)], key=[])
    @triton.jit
    def number(target, block: tl.constexpr):
        places = tl.arange(0, block)
        tl.store(target + places, places)

    target = torch.zeros(128, dtype=torch.int32, device="cuda")
    number[(1,)](target)
    before = torch.cuda.memory_allocated()
    number[(1,)](target)
    assert torch.cuda.memory_allocated() == before
    target.tolist()
    assert "unknown_value" in flagged()


def test_what_a_triton_kernel_writes_in_a_replayed_graph_is_flagged(flagged):
    @triton.jit
    def store_one(target):
        tl.store(target, 1)

    target, graph = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    store_one[(1,)](target)
    with torch.cuda.graph(graph):
        store_one[(1,)](target)
    assert (target.zero_().item(), flagged()) == (0, set())
    graph.replay()
    target.item()
    assert flagged() == {"unknown_value"}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_matrix_multiplies_a_dense_one(layout, flagged):
    edges = torch.eye(64).to_sparse(layout=layout).cuda()
    features = torch.empty(64, 16, device="cuda", requires_grad=True)
    torch.sparse.mm(edges, features).sum().backward()
    assert (features.grad.shape, (edges @ features[:, 0].detach()).shape) == ((64, 16), (64,))
    assert "uncovered_call" not in flagged()


def test_a_product_of_two_sparse_matrices_fails_by_name(journal):
    edges = torch.eye(64).to_sparse_csr().cuda()
    with pytest.raises(RuntimeError):
        edges @ edges
    assert "cusparseSpGEMM" in str(journal())
