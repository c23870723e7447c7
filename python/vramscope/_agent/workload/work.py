"""The four modes. Each is what a plain script would do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .plan import Plan

#: The first step makes the optimizer's state, the second is the first to run beside it, and by the third
#: the allocator's cache has settled.
TRAINING_STEPS = 3
#: Tokens drawn on the host have known values on the virtual GPU, but take RAM.
_MAX_HOST_TOKENS = 1 << 23

Inputs = dict[str, torch.Tensor]


def note_assumptions(plan: Plan, random_inputs: bool = True) -> None:
    if plan.mode == "train":
        plan.assume("optimizer", "AdamW", f"{TRAINING_STEPS} steps, with its state in the model's dtype")
        if plan.task == "embedding":
            plan.assume("loss", "the mean output", "the model has no head")
        else:
            plan.assume("loss", "the model's own", "every token is a label")
    if plan.mode == "generate":
        plan.assume("decoding", "greedy", "no sequence ends early")
    elif plan.task == "seq2seq":
        plan.assume("target length", "--length", "the same as the input")
    if random_inputs:
        plan.assume("inputs", "random tokens", "with no padding")


def random_tokens(plan: Plan, batch: int, length: int, device: str) -> torch.Tensor:
    """Tokens from the middle of the vocabulary, since the special ones are at its ends."""
    vocabulary = plan.config.get_text_config().vocab_size
    drawn_on = "cpu" if batch * length <= _MAX_HOST_TOKENS else device
    return torch.randint(vocabulary // 4, max(vocabulary * 3 // 4, 1), (batch, length), device=drawn_on).to(
        device
    )


def inputs_from(plan: Plan, tokens: torch.Tensor) -> Inputs:
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if plan.mode == "train" and plan.task != "embedding":
        inputs["labels"] = tokens
    elif plan.mode != "generate" and plan.task == "seq2seq":
        inputs["decoder_input_ids"] = tokens
    return inputs


def prepare(plan: Plan, model: Any, inputs: Inputs) -> Callable[..., Any]:
    """Ready the model, and return a function that does the work once."""
    model.train(plan.mode == "train")
    if plan.job["compile"]:
        model.compile()
    if plan.mode == "train":
        return _training_step(plan, model, inputs)
    if plan.mode == "generate":
        return _generation(plan, model, inputs)

    def forward() -> Any:
        with torch.set_grad_enabled(plan.mode == "forward-grad"):
            return model(**inputs)

    return forward


def settle(plan: Plan, once: Callable[[], Any]) -> None:
    """Do the work often enough to reach its peaks."""
    for _ in range(TRAINING_STEPS if plan.mode == "train" else 1):
        once()


def _training_step(plan: Plan, model: Any, inputs: Inputs) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        loss = model(**inputs)[0].mean() if plan.task == "embedding" else model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _generation(plan: Plan, model: Any, inputs: Inputs) -> Callable[..., Any]:
    saved = model.generation_config
    start = next((t for t in (saved.decoder_start_token_id, saved.bos_token_id) if t is not None), 0)
    # With no end token every sequence runs to its full length, whatever tokens come out.
    model.generation_config = type(saved)(pad_token_id=0, decoder_start_token_id=start, use_cache=True)
    model.generation_config.eos_token_id = None

    def generate(**extra: Any) -> Any:
        return model.generate(**inputs, max_new_tokens=plan.job["new_tokens"], do_sample=False, **extra)

    return generate
