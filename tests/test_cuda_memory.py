"""Ways to reach the card other than PyTorch's caching allocator: IPC, cudaMallocAsync and ctypes."""

import pytest

MIB, GIB = 1 << 20, 1 << 30
ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}


@pytest.mark.slow
def test_a_tensor_that_is_shared_with_another_process_is_counted_once(cli):
    source = """
        import json, torch
        def use(shared):
            doubled = shared[: 1 << 20] * 2
            free, total = torch.cuda.mem_get_info()
            print(json.dumps([shared.numel(), (total - free) >> 30]))
        if __name__ == "__main__":
            weights = torch.empty(10 << 30, dtype=torch.uint8, device="cuda")
            child = torch.multiprocessing.get_context("spawn").Process(target=use, args=(weights,))
            child.start()
            child.join()
    """
    outcome = cli.run(source, gpu="t4")
    assert (outcome.run["verdict"], outcome.printed) == ("fits", [10 * GIB, 10])
    assert outcome.device["neighbours"]["peak_allocated"] == MIB
    assert any("shares a tensor" in caveat["message"] for caveat in outcome.caveats("unknown_value"))


def test_the_async_backend_gets_peaks_categories_and_lines(cli):
    source = """
        import json, torch
        model = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
        model(torch.ones(4096, device="cuda")).sum().backward()
        peaks = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]
        model.zero_grad()
        torch.cuda.empty_cache()
        print(json.dumps([*peaks, torch.cuda.memory_reserved(), int(torch.arange(5, device="cuda").sum())]))
    """
    outcome = cli.run(source, env=ASYNC)
    allocated, reserved, trimmed, total = outcome.printed
    device = outcome.device
    assert (device["peak_allocated"], device["peak_reserved"], total) == (allocated, reserved, 10)
    assert trimmed <= reserved - 64 * MIB
    assert device["outside_allocator"] == 0
    assert device["at_peak"]["parameters"] == device["at_peak"]["gradients"] == 64 * MIB
    assert {site["line"] for site in device["top_sites"]} == {2, 3}
    assert "cudaMallocAsync" in outcome.caveats("estimated")[0]["message"]


@pytest.mark.slow
def test_the_async_backend_runs_out_of_memory(cli):
    source = "import torch\nkept = [torch.empty(2 << 30, device='cuda') for _ in range(2)]"
    outcome = cli.run(source, gpu="t4", env=ASYNC)
    assert (outcome.run["verdict"], outcome.run["ooms"][0]["line"]) == ("oom", 2)
    assert outcome.run["needed_at_least"] == 16 * GIB + outcome.device["context"]


def test_libraries_that_are_opened_by_name_reach_the_virtual_gpu(cli):
    source = """
        import ctypes, json, torch
        runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")
        nccl, handle, version = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p(), ctypes.c_int()
        statuses = [
            runtime.cudaMalloc(ctypes.byref(handle), ctypes.c_size_t(1 << 30)),
            nccl.ncclCommInitAll(ctypes.byref(handle), 1, None),
            nccl.ncclGetVersion(ctypes.byref(version)),
        ]
        print(json.dumps([statuses, version.value // 10_000]))
    """
    outcome = cli.run(source)
    assert outcome.printed == [[0, 0, 0], 2]
    assert (outcome.device["outside_allocator"], outcome.device["nccl"]) == (GIB, 556 * MIB)


def test_pinned_memory_stays_mapped_until_it_is_freed(cli):
    source = """
        import ctypes, json, torch
        cuda, pointer, size = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.c_size_t(1 << 30)
        torch.ones(1, device="cuda")
        cuda.cudaHostAlloc(ctypes.byref(pointer), size, 0)
        cuda.cudaFreeHost(pointer)
        # As if they had been unmapped and never unregistered. The system hands them out again.
        cuda.cudaHostRegister(pointer, size, 0)
        address = pointer.value
        statuses = [cuda.cudaHostAlloc(ctypes.byref(pointer), size, 0)]
        statuses += cuda.cudaHostRegister(pointer, size, 0), cuda.cudaHostUnregister(pointer)
        ctypes.memset(pointer, 1, 4096)
        print(json.dumps([pointer.value == address, *statuses, cuda.cudaFreeHost(pointer)]))
    """
    assert cli.run(source).printed == [True, 0, 712, 713, 0]
