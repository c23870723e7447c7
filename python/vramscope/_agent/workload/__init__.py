"""A Hugging Face model and the work that is done with it."""

from typing import Any


class Refusal(Exception):
    """The user's input is wrong. The message names the cause and the fix."""


def packages(job: dict[str, Any]) -> list[str]:
    """What a job imports."""
    needs = {
        "peft": job["lora"],
        "bitsandbytes": job["quantize"] or job["optimizer"] == "adamw-8bit",
        "accelerate": job["strategy"] == "split",
    }
    return ["torch", "transformers", *(package for package, is_needed in needs.items() if is_needed)]
