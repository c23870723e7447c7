"""Serves `gpus --measure`: runs a small model on the first card, and reads what the card then holds."""

from __future__ import annotations

import sys

from ..._agent import environment, failures
from ..._protocol.worker import CannotRun, CardReading, ReadCard, ReadRates, Reply, Unusable
from .. import first_line
from ..channel import Channel


def serve(channel: Channel) -> int:
    problem = _torch_problem()
    while isinstance(request := channel.receive(), ReadCard | ReadRates):
        channel.send(Unusable(problem) if problem else _try_reading(request))
    return 0


def _torch_problem() -> str | None:
    install = environment.install_command("--upgrade", "--force-reinstall", "torch")
    try:
        import torch
    except Exception as error:
        if failures.is_internal(error):
            raise
        return f"{sys.executable} cannot import torch: {error}. Install it with {install}, or give --python."
    if torch.version.cuda is None:
        return f"{sys.executable} has a torch without CUDA. Install the CUDA build: {install}."
    if not torch.cuda.is_available():
        return (
            "torch sees no NVIDIA card here, so there is none to measure. Run this on the machine that has "
            "the card, and check `nvidia-smi` and CUDA_VISIBLE_DEVICES there."
        )
    return None


def _try_reading(request: ReadCard | ReadRates) -> Reply:
    import torch

    from ..measuring import rates

    try:
        if fact := next(environment.missing_kernels(torch, 0), None):
            return CannotRun(fact)
        if isinstance(request, ReadRates):
            return rates.read()
        _run_small_model()
        return _read()
    except RuntimeError as error:
        reason = first_line(error)
        return Unusable(f"a small model cannot run on the card: {reason}. Try again when the card is free.")


def _run_small_model() -> None:
    """Load the kernels and libraries that most models use, since the context grows with them."""
    import torch

    patches = torch.nn.Conv1d(3, 64, kernel_size=4, stride=4)
    block = torch.nn.TransformerEncoderLayer(64, nhead=2, dim_feedforward=128, batch_first=True)
    optimizer = torch.optim.AdamW(torch.nn.ModuleList([patches, block]).cuda().parameters())
    with torch.autocast("cuda", torch.float16):
        output = block(patches(torch.randn(2, 3, 64, device="cuda")).transpose(1, 2))
    output.float().square().mean().backward()
    optimizer.step()
    torch.cuda.synchronize()


def _read() -> CardReading:
    import torch

    found = torch.cuda.get_device_properties(0)
    free, capacity = torch.cuda.mem_get_info(0)
    # Only a recent torch gives the memory's clock and width.
    clock_khz = getattr(found, "memory_clock_rate", 0)
    return CardReading(
        name=found.name,
        capability=(found.major, found.minor),
        multiprocessors=found.multi_processor_count,
        capacity=capacity,
        l2=getattr(found, "L2_cache_size", 0) or None,
        memory_clock_mhz=clock_khz // 1000 or None,
        memory_bus_bits=getattr(found, "memory_bus_width", 0) or None,
        is_integrated=bool(found.is_integrated),
        used=capacity - free,
        reserved=torch.cuda.memory_reserved(0),
        torch=str(torch.__version__),
    )
