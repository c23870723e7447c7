"""What the values layer and the virtual clock cost: a run with each, against the same run without it."""

import sys

from timing import ROOT, VRAMSCOPE, compare, judge

CONFIG = str(ROOT / "examples/llama-3.1-8b.json")
#: Without values, `generate` never learns that it has reached its length. So the loop is written out.
DECODING = """
import sys, torch, transformers
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config)
model.to_empty(device="cuda").eval().requires_grad_(False)
tokens, cache = torch.ones(1, 64, dtype=torch.int64).cuda(), None
for _ in range(128):
    outputs = model(tokens, past_key_values=cache)
    tokens, cache = outputs.logits[:, -1:].argmax(-1), outputs.past_key_values
"""
WORK = {
    "8B training": ["fit", CONFIG, "--gpu", "h200", "--mode", "train", "--length", "1k"],
    "decoding": ["run", "--gpu", "h200", "--", sys.executable, "-c", DECODING, CONFIG],
}


def main() -> bool:
    verdicts = []
    for name, arguments in WORK.items():
        quiet = ["sh", "-c", '"$@" 2>/dev/null', "sh", str(VRAMSCOPE), *arguments]
        without = {layer: ["env", f"VRAMSCOPE_{layer.upper()}=off", *quiet] for layer in ("values", "clock")}
        # The imports alone vary by as much as the clock may add.
        costs = compare({"both": quiet, **without}, rounds=7)
        both, no_values, no_clock = costs["both"], costs["values"], costs["clock"]
        verdicts += [
            judge(f"{name}, time with values", both.seconds / no_values.seconds, " times", at_most=2),
            judge(f"{name}, RAM with values", both.memory / no_values.memory, " times", at_most=1.5),
            judge(f"{name}, time with the clock", both.seconds / no_clock.seconds, " times", at_most=1.15),
        ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
