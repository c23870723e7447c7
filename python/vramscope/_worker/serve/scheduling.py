"""Runs the engine's own scheduler and cache manager through benchmarks, with no model behind them."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any

from vllm import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from ..._protocol.worker import Lengths, Step, Turn, Turned

#: A pipeline takes several calls for a step.
_MAX_CALLS = 100
_salts = itertools.count()


def can_serve(engine: Any) -> bool:
    """Whether a few tokens are a whole request, as they are not for a model that transcribes or embeds."""
    model = engine.vllm_config.model_config
    is_generative = "generate" in engine.get_supported_tasks() and not model.is_encoder_decoder
    return is_generative and model.max_model_len > 3


def _sampling(new_tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False)


def _ordinary_token(config: Any) -> int:
    """A vocabulary has its special tokens at either end."""
    return int(config.model_config.get_vocab_size() // 4)


def serve_one(engine: Any) -> None:
    """Take a short request through the model, which shows that the engine works."""
    engine.add_request("trial", {"prompt_token_ids": [_ordinary_token(engine.vllm_config)]}, _sampling(2))
    for _ in range(_MAX_CALLS):
        if not engine.has_unfinished_requests():
            return
        engine.step()
    raise RuntimeError("vLLM started, and then did not finish a request")


class Benchmark:
    def __init__(self, core: Any, lengths: Lengths) -> None:
        self._scheduler, self._hasher, self._config = (
            core.scheduler,
            core.request_block_hasher,
            core.vllm_config,
        )
        self._lengths, self._sampling = lengths, _sampling(lengths.new_tokens)
        self._token = _ordinary_token(self._config)
        # It keeps this benchmark from the prefixes that earlier ones left in the cache.
        self._salt = str(next(_salts))
        self._arrived = 0
        self._numbers: dict[str, int] = {}
        self._unanswered: set[str] = set()
        self._in_flight: deque[Any] = deque()
        #: How many steps in a row have given every running request one token, and done nothing else.
        self._plain_steps = 0
        self._not_added = 0

    def take(self, turn: Turn) -> Turned:
        began, ended = self._end_step() if turn.has_step_ended else ([], [])
        self._not_added += turn.arrivals
        # Each request holds its tokens in RAM, so no more wait here than one step could take.
        own = max(self._lengths.prompt_tokens - self._lengths.prefix_tokens, 1)
        while (
            self._not_added
            and len(self._scheduler.waiting) <= self._scheduler.max_num_scheduled_tokens // own + 1
        ):
            self._not_added -= 1
            self._add()
        # A window's old blocks are freed a step late, and may then let a request in.
        is_quiet = self._plain_steps > 2 and not (turn.arrivals or ended)
        step = self._schedule(1 + (self._skip(turn.quiet_steps - 1) if is_quiet else 0))
        return Turned(began, ended, step, len(self._scheduler.running))

    def _add(self) -> None:
        number, name, token = self._arrived, f"{self._salt}-{self._arrived}", self._token
        self._arrived += 1
        shared, whole = self._lengths.prefix_tokens, self._lengths.prompt_tokens
        # The model never sees these, so they need not be in its vocabulary.
        prompt = [token] * shared + [token + 1 + number] * (whole - shared)
        request = Request(
            name, prompt, self._sampling, None, cache_salt=self._salt, block_hasher=self._hasher
        )
        self._scheduler.add_request(request)
        self._numbers[name] = number
        self._unanswered.add(name)

    def _end_step(self) -> tuple[list[int], list[int]]:
        """The agent gives a token to each request that is due one."""
        plan = self._in_flight.popleft()
        names = list(plan.num_scheduled_tokens)
        output = ModelRunnerOutput(names, dict(zip(names, itertools.count())), [[]] * len(names))
        began, ended = [], []
        for to_client in self._scheduler.update_from_output(plan, output).values():
            for answer in to_client.outputs:
                if answer.request_id in self._unanswered:
                    self._unanswered.remove(answer.request_id)
                    began.append(self._numbers[answer.request_id])
                if answer.finish_reason is not None:
                    ended.append(self._numbers.pop(answer.request_id))
        return began, ended

    def _skip(self, most: int) -> int:
        """Give every request the tokens of the steps in which nothing else can happen, and return how many.

        The scheduler then takes them as it would a part of a prompt, and finds room for them in the cache.
        """
        running, cache = self._scheduler.running, self._scheduler.kv_cache_manager
        # A pipeline's scheduler holds requests back, and a draft's gives them several tokens.
        if (
            not running
            or self._config.speculative_config
            or self._config.parallel_config.pipeline_parallel_size > 1
        ):
            return 0
        left = min(each.max_tokens - each.num_output_tokens for each in running) - len(self._in_flight) - 2
        settings = self._config.scheduler_config
        budget = min(
            settings.max_num_batched_tokens // len(running), settings.long_prefill_token_threshold or most
        )
        blocks_each = sum(1 / each.block_size for each in cache.coordinator.single_type_managers)
        room = int(cache.block_pool.get_num_free_blocks() / (blocks_each or 1) / len(running))
        if getattr(self._scheduler, "need_mamba_block_aligned_split", False):
            block = self._config.cache_config.block_size
            room = min(room, *(block - each.num_computed_tokens % block for each in running))
        skipped = max(min(most, left, budget - 1, room - 1), 0)
        if skipped:
            for request in running:
                request.append_output_token_ids([self._token] * skipped)
        return skipped

    def _schedule(self, times: int) -> Step | None:
        # A pipeline's scheduler may hold every request back for a round.
        for _ in range(_MAX_CALLS):
            if not self._scheduler.has_unfinished_requests():
                return None
            plan = self._scheduler.schedule()
            if plan.num_scheduled_tokens or self._in_flight:
                break
        if not plan.num_scheduled_tokens:
            self._plain_steps = 0
            return None
        decoding, chunks = {}, []
        for name, tokens in plan.num_scheduled_tokens.items():
            request = self._scheduler.requests[name]
            length = request.num_computed_tokens
            if tokens <= times and length > request.num_prompt_tokens:
                decoding[name] = length - tokens // 2
            else:
                chunks.append((tokens, length))
        is_plain = not chunks and len(decoding) == len(self._scheduler.running)
        self._plain_steps = self._plain_steps + 1 if is_plain else 0
        earlier = [not decoding.keys().isdisjoint(each.num_scheduled_tokens) for each in self._in_flight]
        self._in_flight.append(plan)
        return Step(
            times,
            list(decoding.values()),
            chunks,
            max(itertools.compress(itertools.count(), earlier), default=None),
        )
