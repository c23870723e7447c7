"""`Collector`: record one step's memory, so that later steps can see what comes next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _core, _devices
from ._devices import Device
from ._peaks import Interval

if TYPE_CHECKING:
    import torch

    from ._module_hooks import ModuleHooks


@dataclass(frozen=True)
class Sample:
    """The memory at one point of a step."""

    #: The parameters, gradients and optimizer state on the GPU.
    model_data: int
    #: The allocated peak on the GPU since the sample before.
    overall: int
    host_model_data: int
    #: The most RAM that the process was seen to hold since the sample before.
    host_overall: int
    label: str | None = None

    @property
    def non_model_data(self) -> int:
        """The rest of the GPU's peak: activations and temporaries."""
        return max(self.overall - self.model_data, 0)


class Collector:
    """Samples memory during one step, and plays the samples back during later ones.

    The GPU is `device`, or by default the current one.
    """

    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None, device: Device = None
    ) -> None:
        _devices.check(device)
        self._model, self._optimizer, self._device = model, optimizer, device
        self._samples: list[Sample] = []
        self._next = 0
        #: Between `start` and `finish`, what gives the peaks of the GPU and of the RAM since the last sample.
        self._collecting: tuple[Interval, _core.Sampler] | None = None
        self._hooks: list[ModuleHooks] = []

    def __len__(self) -> int:
        return len(self._samples)

    def __bool__(self) -> bool:
        """`if collector:` holds even when it has no samples."""
        return True

    @property
    def samples(self) -> tuple[Sample, ...]:
        return tuple(self._samples)

    def start(self) -> None:
        """Begin to collect. Samples are added to any that there are."""
        self.finish()
        self._collecting = Interval(), _core.Sampler()

    def sample(self, label: str | None = None) -> Sample | None:
        """Record a sample and return it. Unless collecting, it does nothing."""
        if self._collecting is None:
            return None
        interval, sampler = self._collecting
        index = _devices.resolve(self._device)
        held = self._model_data()
        sample = Sample(
            model_data=held[f"cuda:{index}"],
            overall=interval.take(index).allocated,
            host_model_data=held["cpu"],
            host_overall=sampler.take_resident_peak(),
            label=label,
        )
        self._samples.append(sample)
        return sample

    def finish(self) -> None:
        """Stop collecting."""
        if self._collecting is not None:
            interval, sampler = self._collecting
            interval.close()
            sampler.stop()
            self._collecting = None

    def fetch(self) -> Sample:
        """The next sample, in the order in which they were recorded."""
        if self._next >= len(self._samples):
            advice = "Call rewind() to start over"
            if not self._samples:
                advice = "Call start(), sample() and finish() first"
            raise IndexError(f"All {len(self._samples)} samples have been fetched. {advice}.")
        self._next += 1
        return self._samples[self._next - 1]

    def rewind(self) -> None:
        """Make `fetch` begin again with the first sample."""
        self._next = 0

    def clear(self) -> None:
        """Forget every sample."""
        self._samples.clear()
        self.rewind()

    def attach(self, modules: Iterable[torch.nn.Module] | None = None) -> Collector:
        """Sample before and after the forward and the backward pass of modules of the model.

        By default those are the modules that have no children, or have parameters of their own.
        """
        from ._module_hooks import ModuleHooks

        self.detach()
        if modules is None:
            modules = [each for each in self._model.modules() if each._parameters or not each._modules]
        chosen = set(map(id, modules))
        for name, module in self._model.named_modules():
            if id(module) in chosen:
                self._hooks.append(ModuleHooks(module, name or "model", self.sample, self._is_collecting))
        return self

    def detach(self) -> None:
        """Remove the hooks that `attach` added."""
        while self._hooks:
            self._hooks.pop().remove()

    def _is_collecting(self) -> bool:
        return self._collecting is not None

    def _model_data(self) -> Counter[str]:
        """The bytes on each device. A storage counts once, however many views it has."""
        parameters = list(self._model.parameters())
        states = [] if self._optimizer is None else list(self._optimizer.state.values())
        storages = {}
        for tensor in _plain_tensors([parameters, [parameter.grad for parameter in parameters], states]):
            storage = tensor.untyped_storage()
            storages[str(tensor.device), storage.data_ptr()] = storage.nbytes()
        totals: Counter[str] = Counter()
        for (device, _), size in storages.items():
            totals[device] += size
        return totals


def _plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    """The tensors that really hold the memory of a structure: a DTensor's shard, a sparse tensor's parts."""
    import torch

    if isinstance(value, dict):
        yield from _plain_tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _plain_tensors(each)
    elif not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return
    elif flatten := getattr(value, "__tensor_flatten__", None):
        names, _ = flatten()
        yield from _plain_tensors([getattr(value, name) for name in names])
    elif value.is_sparse:
        yield from (value._indices(), value._values())
    elif value.layout is torch.strided:
        yield value
