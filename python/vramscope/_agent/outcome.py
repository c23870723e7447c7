"""Records how the run went: its cards, its out-of-memory errors, and how it ended."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections import deque
from typing import Any, NamedTuple, NoReturn

from .._protocol import facts, journal, variables
from . import endings, environment, failures, history, native, outside, probe, ranks, stack
from .checkpoints import unspared
from .hooks import Call
from .timing import clock

#: A program that waits for memory and tries again would do so for ever.
MOST_RETRIES = 25


class _Retry(NamedTuple):
    requested: int
    allocated: int
    iteration: int


class _Moment(NamedTuple):
    process: int
    allocations: int


#: The latest failed allocations.
_retries: deque[_Retry] = deque(maxlen=MOST_RETRIES)
#: The process that is using CUDA. A forked child inherits this module, and not the device.
_owner: int | None = None
_finished: int | None = None
#: The error that was last printed or exited on, and when.
_last_error: journal.LastError | None = None
_last_error_at: _Moment | None = None


def install() -> None:
    global _owner
    _owner = os.getpid()
    torch = sys.modules["torch"]
    _record_process()
    for index in range(torch._C._cuda_getDeviceCount()):
        card = torch.cuda.get_device_properties(index)
        threads = card.multi_processor_count * card.max_threads_per_multi_processor
        probe.record(journal.Card(index, card.name, threads, card.total_memory))
        outside.watch(index, str(card.uuid))
    failures.observe_out_of_memory(_on_out_of_memory)
    history.begin()


def join_job(call: Call) -> Any:
    """Record the rank that `init_process_group` gives this process."""
    result = call()
    ranks.join()
    if _owner == os.getpid():
        _record_process()
    return result


def note(error: BaseException) -> None:
    """Remember an error that the program caught, in case it is the one that it gives up on."""
    global _last_error, _last_error_at
    if isinstance(error, SystemExit):
        is_recorded = isinstance(error.code, int) and _owner == os.getpid()
        if not error.code or is_recorded or _is_last_error_fresh():
            return
    # The error itself would keep its frames' tensors alive.
    _last_error, _last_error_at = failures.describe(error, journal.LastError), _now()


def fail_thread(error: BaseException) -> None:
    if failures.is_a_librarys_own(error):
        note(error)
        if _owner == os.getpid():
            probe.report(facts.library_thread_failed(error=failures.summary(error).rstrip(".")))
    elif _owner == os.getpid():
        probe.record(failures.describe(error, journal.Failed))


def finish(error: BaseException | None) -> None:
    """Record the end. `error` is the exception that nothing caught."""
    global _finished
    if _finished == os.getpid():
        return
    _finished = os.getpid()
    if error is not None:
        failure = failures.describe(error, journal.Failed)
        hint = unspared.hint_for(failure.message)
        if early := _batch_given_early():
            hint = f"--steps had given it batch {early} before its turn; --look-ahead 0 does not"
        if hint:
            failure = dataclasses.replace(failure, message=f"{failure.message.rstrip('.')}. {hint}")
        probe.record(failure)
    elif _last_error and _is_last_error_fresh():
        probe.record(_last_error)
    elif _owner != os.getpid():
        return
    _record_process()
    if _owner != os.getpid():
        return
    # It imports torch, which a process that merely failed may not have.
    from . import labels, phases

    labels.label_everything()
    if undone := phases.work_undone():
        probe.record(undone)
    if error is None and _last_error is None and phases.has_unused_graph():
        probe.report(facts.graph_unused())
    if error is None:
        unspared.report_if_unused()
    if phases.keeps_activations():
        probe.record(journal.KeptActivations())
    native.probe_sum_up()
    clock.end()
    torch = sys.modules["torch"]
    for index in range(torch._C._cuda_getDeviceCount()):
        stats = torch._C._cuda_memoryStats(index)
        allocated, reserved = (stats[name]["all"]["peak"] for name in ("allocated_bytes", "reserved_bytes"))
        probe.record(journal.Peaks(index, allocated, reserved))
        outside.finish(index)
        if stats["num_alloc_retries"]:
            probe.record(journal.CacheFreed())
    history.save(ranks.rank() or 0)
    # Autograd's thread takes the GIL just after `backward` returns, and aborts if Python has gone.
    time.sleep(0.01)


def hand_over() -> None:
    """Record the end of a program that another is about to replace in this process."""
    if _owner == os.getpid():
        finish(None)
        probe.record(journal.Exited(status=0, at=time.time_ns()))


def give_up(reason: str) -> NoReturn:
    """End a process that would otherwise never end. The report gives `reason` and the current line."""
    probe.record(journal.Failed(reason, origin=0))
    endings.exit_now(1)


def _now() -> _Moment:
    return _Moment(os.getpid(), native.probe_allocations() if _owner == os.getpid() else 0)


def _is_last_error_fresh() -> bool:
    """Whether the process has allocated nothing since."""
    return _last_error_at == _now()


def _batch_given_early() -> int | None:
    return getattr(sys.modules.get(f"{__package__}.steps.loaders"), "given_early", None)


def _record_process() -> None:
    multiprocessing = sys.modules.get("multiprocessing.process")
    process = journal.Process(
        rank=ranks.rank(),
        local_rank=ranks.local_rank(),
        is_daemon=bool(multiprocessing and multiprocessing.current_process().daemon),
        is_one_liner=sys.argv[:1] == ["-c"],
        is_compile_worker="/torch/_inductor/compile_worker/" in "".join(sys.argv[:1]),
        versions=environment.versions(),
        allocator_settings=environment.allocator_settings(),
    )
    probe.record(process)


def _on_out_of_memory(allocation: journal.FailedAllocation) -> None:
    from . import labels, phases

    labels.label_everything()
    process = outside.process_total(allocation.device)
    probe.record(journal.Oom(dataclasses.replace(allocation, process=process)))
    probe.record(journal.RanOutIn([frame.f_code.co_name for frame in stack.frames()][::-1]))
    if early := _batch_given_early():
        probe.report(facts.ran_out_on_early_batch(batch=early))
    _retries.append(_Retry(allocation.requested, allocation.allocated, phases.steps.iterations))
    if _retries.count(_retries[0]) == MOST_RETRIES and variables.is_dry_run():
        message = f"It was ended, having run out at the same point {MOST_RETRIES} times in a row."
        probe.report(facts.retries_ended(times=MOST_RETRIES))
        probe.record(journal.Failed(message, out_of_memory=True))
        finish(None)
        endings.exit_now(1)
