"""The published steps, each timed with CUDA events. The last line printed is its seconds.

Usage: steps.py train BACKEND BATCH LENGTH | prefill BATCH LENGTH | decode BATCH LENGTH NEW_TOKENS
       steps.py float32 CONFIG BATCH LENGTH | vision MODEL infer|train BATCH
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from common import between, event, seconds, transformers_config


def third_call(work: Callable[[], object]) -> float:
    work(), work()
    torch.cuda.synchronize()
    return seconds(work, 1)


def without_weights(config: str, dtype: torch.dtype) -> Any:
    import transformers

    task = "SequenceClassification" if "bert" in config else "CausalLM"
    torch.set_default_dtype(dtype)
    with torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{task}").from_config(transformers_config(config))
    torch.set_default_dtype(torch.float32)
    model.to(dtype).to_empty(device="cuda").tie_weights()
    for buffer in model.buffers():
        buffer.zero_()
    return model.eval()


def ones(batch: str, length: str | int) -> torch.Tensor:
    return torch.ones(int(batch), int(length), dtype=torch.long, device="cuda")


def train(backend: str, batch: str, length: str) -> float:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    model, mask = without_weights("Llama-3.2-1B", torch.bfloat16).train(), ones(batch, length)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    embeddings = torch.randn(*mask.shape, model.config.hidden_size, dtype=torch.bfloat16, device="cuda")

    def step() -> None:
        with sdpa_kernel(getattr(SDPBackend, f"{backend.upper()}_ATTENTION")):
            logits = model(inputs_embeds=embeddings, attention_mask=mask).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), mask.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return third_call(step)


@torch.no_grad()
def prefill(batch: str, length: str) -> float:
    model, tokens = without_weights("Llama-2-7b-hf", torch.float16), ones(batch, length)
    return third_call(lambda: model(tokens, attention_mask=tokens))


def decode(batch: str, length: str, new_tokens: str) -> float:
    """A token's time grows in a straight line with the cache, so the mean is that of the middle token."""
    model, ends = without_weights("Llama-2-7b-hf", torch.float16), []
    tokens = ones(batch, int(length) + int(new_tokens) // 2 - 2)
    model.register_forward_hook(lambda *_: ends.append(event()))
    model.generate(tokens, attention_mask=tokens, min_new_tokens=3, max_new_tokens=3, pad_token_id=0)
    return between(*ends[-2:])


@torch.no_grad()
def float32(config: str, batch: str, length: str) -> float:
    model, tokens = without_weights(config, torch.float32), ones(batch, length)
    return third_call(lambda: model(tokens))


def vision(name: str, mode: str, batch: str) -> float:
    import timm

    torch.backends.cudnn.benchmark = True
    model = timm.create_model(name).to("cuda", memory_format=torch.channels_last).train(mode == "train")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, nesterov=True)
    images = torch.randn(int(batch), 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
    labels = ones(batch, 1).flatten()

    def step() -> None:
        with torch.set_grad_enabled(model.training), torch.autocast("cuda", torch.float16):
            logits = model(images)
            if not model.training:
                return
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return third_call(step)


WORKLOADS = {each.__name__: each for each in (train, prefill, decode, float32, vision)}
print(WORKLOADS[sys.argv[1]](*sys.argv[2:]))
