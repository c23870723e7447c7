"""What the values layer costs: a run with it, against the same run without it."""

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
        costs = compare({"on": quiet, "off": ["env", "VRAMSCOPE_VALUES=off", *quiet]}, rounds=3)
        on, off = costs["on"], costs["off"]
        verdicts.append(judge(f"{name}, time", on.seconds / off.seconds, " times", at_most=2))
        verdicts.append(judge(f"{name}, RAM", on.memory / off.memory, " times", at_most=1.5))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
