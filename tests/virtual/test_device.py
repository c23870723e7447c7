import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

GIB = 1 << 30
SITE = Path(torch.__file__).parent.parent


def test_each_card_keeps_its_own_books_and_fills_at_its_capacity():
    torch.cuda.empty_cache()
    (free, total), other = torch.cuda.mem_get_info(0), torch.cuda.mem_get_info(1)
    held = torch.empty(70 * GIB, dtype=torch.uint8, device="cuda:0")
    assert (torch.cuda.mem_get_info(0), torch.cuda.mem_get_info(1)) == ((free - 70 * GIB, total), other)
    with pytest.raises(torch.OutOfMemoryError, match=r"total capacity of 79\.11 GiB"):
        torch.empty(10 * GIB, dtype=torch.uint8, device="cuda:0")
    assert held.to("cuda:1").device.index == 1
    assert torch.arange(3, device="cuda:1").to("cuda:0").tolist() == [0, 1, 2]


def test_streams_have_pools_of_their_own():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for stream in (torch.cuda.Stream(), torch.cuda.Stream(priority=-1)):
        with torch.cuda.stream(stream):
            torch.empty(GIB, dtype=torch.uint8, device="cuda")
        torch.cuda.current_stream().wait_stream(stream)
    assert (torch.cuda.memory_reserved() - before, stream.priority) == (2 * GIB, -1)


def test_a_graph_has_a_private_pool_and_what_it_writes_is_unknown(flagged):
    counter, untouched = torch.zeros(2, 128, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
        torch.empty(GIB, dtype=torch.uint8, device="cuda")
    pooled = [
        each["total_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == graph.pool()
    ]
    assert GIB in pooled
    counter.fill_(5)
    graph.replay()
    assert (untouched.sum().item(), flagged()) == (0, set())
    counter.sum().item()
    assert flagged() == {"unknown_value"}


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_only_plain_attention_holds_the_scores(backend):
    query = torch.empty(1, 8, 8192, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with sdpa_kernel(getattr(SDPBackend, backend)):
        torch.nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
    assert (torch.cuda.max_memory_allocated() - before > GIB) == (backend == "MATH")


@pytest.mark.parametrize("benchmark", [False, True])
def test_convolution_and_batch_norm_invent_no_memory(benchmark):
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3, padding=1), torch.nn.BatchNorm2d(16)).cuda()
    images = torch.empty(64, 16, 128, 128, device="cuda")
    before = torch.cuda.memory_allocated()
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
        output = model(images)
        assert type(output.grad_fn).__name__ == "CudnnBatchNormBackward0"
        assert torch.cuda.memory_allocated() - before == pytest.approx(2 * images.nbytes, abs=1 << 16)
        output.sum().backward()


@pytest.mark.parametrize(
    ("dtype", "layout", "copies"),
    [
        (torch.bfloat16, torch.contiguous_format, 2),
        (torch.float32, torch.contiguous_format, 2),
        (torch.float16, torch.channels_last, 0),
    ],
)
def test_a_convolutions_workspace_follows_its_dtype_and_layout(dtype, layout, copies):
    images = torch.empty(64, 16, 128, 128, device="cuda", dtype=dtype).to(memory_format=layout)
    weight = torch.empty(16, 16, 3, 3, device="cuda", dtype=dtype).to(memory_format=layout)
    torch.cuda.reset_peak_memory_stats()
    output = torch.conv2d(images, weight, padding=1)
    workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert workspace / output.nbytes == pytest.approx(copies, abs=0.1)


def test_an_operator_that_nvrtc_compiles_runs(flagged):
    assert torch.special.i0e(torch.zeros((), device="cuda")).item() == pytest.approx(1)
    assert not flagged()


def test_nvml_agrees_with_the_runtime():
    nvml, handle, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    free, total = torch.cuda.mem_get_info(1)
    assert nvml.nvmlDeviceGetHandleByIndex_v2(1, ctypes.byref(handle)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo(handle, memory) == 0
    assert list(memory) == [total, free, total - free]


def test_a_call_that_strays_into_the_real_runtime_is_named(flagged, capfd):
    assert ctypes.CDLL(f"libcudart.so.{torch.version.cuda[:2]}").cudaDeviceReset() != 0
    assert flagged() == {"uncovered_call"}
    assert "cudaDeviceReset" in capfd.readouterr().err


def test_every_function_that_torch_imports_is_answered():
    listing = subprocess.check_output(["nm", "-D", "-u", *(SITE / "torch/lib").glob("*.so")], text=True)
    imported = set(
        re.findall(r"\b(?:__cuda|cuda[A-Z]|cublas|cudnn|cusolverDn|cufft|cu(?!File)[A-Z])\w+", listing)
    )
    left_to_nvidia = {name for name in imported if re.search("Version$|Error(String|Name)$|Property$", name)}
    ours = ctypes.CDLL("libcuda.so.1")
    assert len(imported) > 250
    assert {name for name in imported - left_to_nvidia if not hasattr(ours, name)} == set()


def test_device_properties_have_the_layout_of_nvidias_header(tmp_path):
    (tmp_path / "read.c").write_text("""
        #include <string.h>
        #include <cuda_runtime_api.h>
        void fields(long *out) {
            struct { struct cudaDeviceProp card; char after[64]; } held;
            memset(&held, 7, sizeof held);
            cudaGetDeviceProperties(&held.card, 1);
            struct cudaDeviceProp p = held.card;
            long all[] = {
                p.totalGlobalMem >> 20, p.major, p.multiProcessorCount, p.pciBusID,
                p.maxThreadsPerMultiProcessor, p.sharedMemPerBlockOptin, p.maxBlocksPerMultiProcessor,
                p.clusterLaunch, p.reserved[sizeof p.reserved / sizeof(int) - 1], held.after[0],
            };
            memcpy(out, all, sizeof all);
        }
    """)
    headers = next(SITE.glob("nvidia/*/include/cuda_runtime_api.h")).parent
    includes = [f"-I{headers}", f"-I{SITE}/triton/backends/nvidia/include"]
    subprocess.run(["cc", "-shared", "-fPIC", *includes, "read.c", "-o", "read.so"], cwd=tmp_path, check=True)
    fields = (ctypes.c_long * 10)()
    ctypes.CDLL(str(tmp_path / "read.so")).fields(fields)
    assert list(fields) == [81009, 9, 132, 2, 2048, 227 << 10, 32, 1, 0, 7]


def test_a_forked_child_gets_cudas_error_and_can_still_ask_nvml():
    torch.empty(1, device="cuda")
    cuda, address, count = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.c_uint()
    if not (child := os.fork()):
        os._exit(cuda.nvmlDeviceGetCount(ctypes.byref(count)) or cuda.cudaMalloc(ctypes.byref(address), 1))
    initialization_error = 3
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == initialization_error


@pytest.mark.parametrize("kind", ["private", "shared", "private file", "shared file"])
def test_a_large_copy_of_unknown_values_leaves_zeros_in_any_memory(kind, tmp_path):
    ones, path = torch.ones(4 << 20, dtype=torch.uint8), tmp_path / "ones"
    path.write_bytes(b"\1" * len(ones))
    if "file" in kind:
        ones = torch.from_file(str(path), "shared" in kind, len(ones), dtype=ones.dtype)
    elif kind == "shared":
        ones.share_memory_()
    assert not ones.copy_(torch.empty_like(ones, device="cuda")).any()
