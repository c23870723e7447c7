"""The Python process behind `fit`, `bench`, `doctor` and `explain --what-if`.

`main` starts the module of one of those roles, which answers requests over a `channel`. A job's `source`
becomes a `subject`. That is a `diffusion` pipeline, or a `transformer`, which goes through `plan` (its family
and settings), `model`, `placement`, `feed` and `work`.

Like the agent, it runs in the user's interpreter and imports vramscope's files only relatively.
"""


class Refusal(Exception):
    """The user's input is wrong. The message names the cause and the fix."""


class Misprediction(BaseException):
    """The steps that were skipped from `token` on were not as predicted, so this process's figures are void.

    It is no `Exception`, since it has to pass through a model's code uncaught.
    """

    def __init__(self, token: int) -> None:
        self.token = token
