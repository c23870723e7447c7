"""The Python process behind `fit`, `bench`, `serve`, `doctor`, `gpus --measure` and `explain --what-if`.

`main` starts one of the `roles`, which answers requests over a `channel`. For `fit` and `bench`, a job's
`source` gets a `plan` and becomes a `subject`: a `transformer`, or a `diffusion` pipeline.

Like the agent, it runs in the user's interpreter and imports vramscope's files only relatively.
"""

#: The advice for work that the worker cannot set up itself.
USE_RUN = "Use `vramscope run` with a program of yours"


class Refusal(Exception):
    """The user's input is wrong. The message names the cause and the fix."""


class Misprediction(BaseException):
    """The steps that were skipped from `token` on were not as predicted, so this process's figures are void.

    It is no `Exception`, since it has to pass through a model's code uncaught.
    """

    def __init__(self, token: int) -> None:
        self.token = token


def first_line(error: BaseException) -> str:
    """The start of a library's message, to quote within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")
