"""Prints the CPU seconds that a token of Llama 3.1 8B takes: `decoding.py cuda|cpu TOKENS loop|generate`.

On the CPU the same 32 layers are tiny, so that only PyTorch's own overhead is left.
"""

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

device, tokens, how = sys.argv[1], int(sys.argv[2]), sys.argv[3]
names = ("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads", "num_key_value_heads")
sizes = (4096, 14336, 128256, 32, 8) if device == "cuda" else (16, 32, 64, 4, 1)
config = LlamaConfig(
    num_hidden_layers=32, max_position_embeddings=8192, **dict(zip(names, sizes, strict=True))
)
torch.set_num_threads(1)
torch.set_default_dtype(torch.bfloat16 if device == "cuda" else torch.float32)
with torch.device(device):
    model = LlamaForCausalLM(config).eval()
prompt = torch.ones(8 if device == "cuda" else 1, 64, dtype=torch.long, device=device)

with torch.no_grad():
    outputs = model(prompt)
    started = time.process_time()
    if how == "generate":
        model.generate(prompt, do_sample=True, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
    else:
        for _ in range(tokens):
            outputs = model(outputs.logits[:, -1:].argmax(-1), past_key_values=outputs.past_key_values)
print((time.process_time() - started) / tokens)
