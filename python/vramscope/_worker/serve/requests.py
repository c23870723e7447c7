"""Gives a running engine requests, which show that it serves, and times its steps."""

from __future__ import annotations

import itertools
from typing import Any

from vllm import SamplingParams

from ..._protocol.worker import Decoding, Estimate, Served
from . import stopwatch

#: The numbers of users to time, as far as there is room for them. The limit itself is timed too.
LOADS = (1, 8, 32, 128, 512)
#: Of so many steps of decoding, the last but one is timed. It has another on either side, as in a long run.
DECODING_STEPS = 3
#: A pipeline takes several calls for a step, and a small batch takes a prompt in several steps.
MAX_CALLS = 10_000


def can_serve(engine: Any) -> bool:
    """Whether a few tokens are a whole request, as they are not for a model that transcribes or embeds."""
    model = engine.vllm_config.model_config
    is_generative = "generate" in engine.get_supported_tasks() and not model.is_encoder_decoder
    return is_generative and model.max_model_len > DECODING_STEPS


class Client:
    def __init__(self, engine: Any) -> None:
        self._engine, self._config = engine, engine.vllm_config
        self._numbers = itertools.count()
        self._served = 0
        self._has_unpriced_layers = False

    def measure(self, new_tokens: int, users: int) -> Served:
        """For requests of the full length that end in `new_tokens`, of which there is room for `users`."""
        prompt = self._config.model_config.max_model_len - new_tokens
        budget = self._config.scheduler_config.max_num_batched_tokens
        whole, rest = divmod(prompt, budget)
        # Attention grows in proportion to the length so far, so the middle chunk stands for all whole ones.
        chunks = [(budget, (whole + 1) * budget // 2, whole), (rest, prompt, 1)]
        times = [(self._prefill(size, keys), count) for size, keys, count in chunks if size and count]
        prefill = Estimate(*(sum(time[end] * count for time, count in times) for end in range(3)))

        limit = max(min(users, self._config.scheduler_config.max_num_seqs), 1)
        loads = [*(load for load in LOADS if load < limit), limit]
        decoding = [Decoding(load, Estimate(*self._decode(load, prompt + new_tokens // 2))) for load in loads]
        return Served(self._served, prompt, new_tokens, prefill, decoding, self._has_unpriced_layers)

    def _prefill(self, tokens: int, keys: int) -> list[float]:
        return self._time([tokens], 1, keys, slice(0, None))

    def _decode(self, users: int, keys: int) -> list[float]:
        return self._time([1] * users, DECODING_STEPS, keys, slice(-3, -1))

    def _time(self, prompts: list[int], new_tokens: int, keys: int, part: slice) -> list[float]:
        """The time that a `part` of the ranks' moments spans. A token passes through every stage in turn."""
        self._engine.collective_rpc(stopwatch.start, args=(keys,))
        self._serve(prompts, new_tokens)
        by_stage = {}
        for reading in self._engine.collective_rpc(stopwatch.stop):
            first, *_, last = reading.moments[part]
            by_stage[reading.stage] = [end - start for start, end in zip(first, last, strict=True)]
            self._has_unpriced_layers |= reading.has_unpriced_layers
        likely, low, high = map(sum, zip(*by_stage.values(), strict=True))
        return [likely, min(low, likely), max(high, likely)]

    def _serve(self, prompts: list[int], new_tokens: int) -> None:
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        vocabulary = self._config.model_config.get_vocab_size()
        for length in prompts:
            # The special tokens are at either end, and prompts that begin alike would share their cache.
            number = next(self._numbers)
            token = vocabulary // 4 + number % (vocabulary // 2)
            self._engine.add_request(str(number), {"prompt_token_ids": [token] * length}, sampling)
        for _ in range(MAX_CALLS):
            if not self._engine.has_unfinished_requests():
                return
            self._served += sum(output.finished for output in self._engine.step())
        raise RuntimeError("vLLM started, and then did not finish its requests")
