"""Fetches a model's small files from the Hub, or says why it cannot. It never waits for long."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from .._protocol import facts
from . import Refusal, first_line

#: How many seconds the Hub has to answer a question, and to send a file.
ANSWER_SECONDS, DOWNLOAD_SECONDS = 15, 120


class Unfetched(Refusal):
    """A file may exist, and could not be had."""

    def __init__(self, repository: str, name: str, cause: str, advice: str) -> None:
        super().__init__(f"cannot fetch {name} of {repository}: {cause}. {advice}")
        self.name, self.cause = name, cause


class _TooLate(BaseException):
    """The Hub's client would catch an `Exception`, and try again."""


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        #: Each file is asked for once, since a forked child must not use its parent's connections.
        self._fetched: dict[str, Path | Unfetched | None] = {}
        #: Once the Hub has been silent or busy, only the cache is used.
        self._outage: BaseException | None = None
        #: The files that the cache gave because the Hub would not, each with the cause.
        self._stale: dict[str, str] = {}

    def fetch(self, name: str) -> Path | None:
        """A file's place in the cache, or None if there is no such file. It raises `Unfetched`."""
        if name not in self._fetched:
            self._fetched[name] = self._fetch(name)
        if isinstance(found := self._fetched[name], Unfetched):
            raise found
        return found

    @property
    def staleness(self) -> list[facts.Fact]:
        causes = list(self._stale.values())
        return (
            [facts.stale_cache(repository=self.name, files=[*self._stale], cause=causes[0])] if causes else []
        )

    @cached_property
    def listing(self) -> dict[str, int] | None:
        """The name and size of each of its files, if the Hub will say."""
        from huggingface_hub import HfApi

        with contextlib.suppress(Exception, _TooLate), self._asking(ANSWER_SECONDS):
            files = HfApi().model_info(self.name, revision=self.revision, files_metadata=True).siblings
            return {file.rfilename: file.size or 0 for file in files}
        return None

    def _fetch(self, name: str) -> Path | Unfetched | None:
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            return self._download(name)
        except errors.HFValidationError:
            raise Refusal(
                f"{self.name} is no file or folder, and no Hub id either. An id looks like "
                "openai-community/gpt2."
            ) from None
        except (Exception, _TooLate) as error:
            failure = _root(error)
        if not isinstance(failure, errors.RevisionNotFoundError):
            # The cache also remembers the files that did not exist.
            if cached := try_to_load_from_cache(self.name, name, revision=self.revision):
                if not isinstance(cached, str):
                    return None
                if not isinstance(failure, errors.OfflineModeIsEnabled):
                    self._stale[name] = self._explain(failure)[0]
                return Path(cached)
            # A mirror may forbid what it does not have.
            if self.listing is not None and name not in self.listing:
                return None
        return Unfetched(self.name, name, *self._explain(failure))

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        # A download would wait out a rate limit, which takes minutes. This question fails at once.
        with self._asking(ANSWER_SECONDS), contextlib.suppress(errors.EntryNotFoundError):
            get_hf_file_metadata(hf_hub_url(self.name, name, revision=self.revision))
        try:
            with self._asking(DOWNLOAD_SECONDS):
                return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.LocalEntryNotFoundError:
            raise
        except errors.EntryNotFoundError:
            return None

    @contextlib.contextmanager
    def _asking(self, seconds: float) -> Iterator[None]:
        if self._outage:
            raise self._outage
        try:
            with _deadline(seconds):
                yield
        except (Exception, _TooLate) as error:
            if _status(_root(error)) in (None, 429):
                self._outage = error
            raise

    def _explain(self, error: BaseException) -> tuple[str, str]:
        """The cause of a failure, and the fix."""
        from huggingface_hub import constants, errors

        page, status = f"https://huggingface.co/{self.name}", _status(error)
        copy = "or give a copy of the model's config"
        if isinstance(error, errors.GatedRepoError):
            return f"it is gated (HTTP {status})", f"Accept its terms at {page} and set HF_TOKEN, {copy}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no revision {self.revision}", "Give --revision a branch, a tag or a commit."
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"it is no file or folder, and is not on the Hub or is private (HTTP {status})",
                "Check the spelling; if it is private, set HF_TOKEN.",
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            wanted = f"its revision {self.revision}" if self.revision else "it"
            return (
                f"{wanted} is not in the cache, and the Hub is switched off",
                f"Check the spelling, run once without --offline and HF_HUB_OFFLINE, {copy}.",
            )
        if status is None:
            detail = (
                "in time" if isinstance(error, _TooLate) else f"({first_line(error) or type(error).__name__})"
            )
            return (
                f"{constants.ENDPOINT} did not answer {detail}",
                f"Check the network and HF_ENDPOINT, {copy}.",
            )
        names = "the spelling and --revision" if self.revision else "the spelling"
        cause, advice = {
            401: ("the Hub did not accept the token", "Set HF_TOKEN to a valid one"),
            403: ("the Hub forbids access", f"Check {names}, what HF_TOKEN may read, and any proxy"),
            404: ("it is not on the Hub", f"Check {names}"),
            429: ("the Hub's rate limit is reached", "Wait a few minutes, set HF_TOKEN for a higher limit"),
        }.get(status, ("the Hub failed", "Try again later"))
        return f"{cause} (HTTP {status})", f"{advice}, {copy}."


def _root(error: BaseException) -> BaseException:
    """The true failure. The client reports most as a miss in the cache, with that as the cause."""
    from huggingface_hub import errors

    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Raise `_TooLate` from an alarm, since the client's timeouts are for each read, and it retries.

    A timer thread would not survive a fork.
    """

    def ring(*_: object) -> None:
        raise _TooLate

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
