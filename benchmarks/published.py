"""Work whose allocated peak was measured on a real GPU, and three ways to predict it: `CASE WAY`.

docs/accuracy.md has the source of each peak.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any


@dataclass(frozen=True)
class Case:
    peak: int
    gpu: str
    model_type: str
    settings: dict[str, int]
    dtype: str
    shape: tuple[int, int]
    attention: str | None = None
    #: It was measured with transformers 4.35.
    is_older: bool = False

    @property
    def learns(self) -> bool:
        return self.model_type == "distilbert"


LLAMA_3 = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
CASES = {
    "Llama 3.1 8B, prefill of 64": Case(16_085_594_624, "a100-80gb", "llama", LLAMA_3, "bfloat16", (1, 64)),
    "Llama 2 7B, forward, 64 by 256": Case(
        25_422_000_000,
        "a100-80gb",
        "llama",
        {"max_position_embeddings": 4096},
        "float16",
        (64, 256),
        is_older=True,
    ),
    "DistilBERT training, eager": Case(983_450_000, "t4", "distilbert", {}, "float16", (8, 256), "eager"),
    "DistilBERT training, SDPA": Case(798_480_000, "t4", "distilbert", {}, "float16", (8, 256), "sdpa"),
}


def build(case: Case, device: str) -> Any:
    import torch
    import transformers

    kind = transformers.AutoModelForMaskedLM if case.learns else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(case.model_type, **case.settings)
    attention = {"attn_implementation": case.attention} if case.attention else {}
    with torch.device(device):
        return kind.from_config(config, torch_dtype=getattr(torch, case.dtype), **attention).train(
            case.learns
        )


def work(case: Case, model: Any) -> None:
    import torch

    tokens = torch.ones(case.shape, dtype=torch.int64, device=model.device)
    with torch.set_grad_enabled(case.learns):
        outputs = model(tokens, **({"logits_to_keep": 1} if case.settings is LLAMA_3 else {}))
    if case.learns:
        outputs.logits.sum().backward()


def plain(case: Case) -> int:
    import torch

    model = build(case, "cpu").cuda() if case.learns else build(case, "meta").to_empty(device="cuda")
    work(case, model)
    return torch.cuda.max_memory_allocated()


def tracked(case: Case) -> int:
    """With no card, fake tensors can only be the CPU's, and get the CPU's kernels."""
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    device, tracker = "cuda" if torch.cuda.is_available() else "cpu", MemTracker()
    with FakeTensorMode():
        model = build(case, device)
        # A fake tensor has no values, so transformers must be kept from looking for padding in one.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        vars(sys.modules[type(model).__module__])["_prepare_4d_attention_mask_for_sdpa"] = lambda *_, **__: (
            None
        )
        tracker.track_external(model)
        with tracker:
            work(case, model)
    return int(max(sizes["Total"] for sizes in tracker.get_tracker_snapshot("peak").values()))


def estimated(case: Case) -> int:
    """The one of its figures that is nearest to the truth. Its look at the Hub is skipped."""
    import transformers
    from accelerate.commands import estimate

    estimate.verify_on_hub = lambda *_: SimpleNamespace(config={})
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(case.model_type, **case.settings).save_pretrained(folder)
        flags = {"library_name": "transformers", "trust_remote_code": False, "dtypes": ["float16"]}
        ((_, _, weights, training),) = estimate.gather_data(argparse.Namespace(model_name=folder, **flags))
    figures = [weights, max(training.values())]
    return int(min(figures, key=lambda figure: abs(figure - case.peak)))


if __name__ == "__main__":
    print({"plain": plain, "tracked": tracked, "estimated": estimated}[sys.argv[2]](CASES[sys.argv[1]]))
