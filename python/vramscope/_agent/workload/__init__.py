"""A Hugging Face model and the work that is done with it."""


class Refusal(Exception):
    """The user's input is wrong. The message names the cause and the fix."""
