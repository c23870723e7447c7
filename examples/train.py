"""An ordinary training loop. Try it with `vramscope run --gpu t4 --steps 3 -- python examples/train.py`."""

import torch
from torch import nn

VOCABULARY, WIDTH = 32_000, 1024

layer = nn.TransformerEncoderLayer(WIDTH, nhead=16, dim_feedforward=4 * WIDTH, batch_first=True)
body = nn.TransformerEncoder(layer, num_layers=6)
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), body, nn.Linear(WIDTH, VOCABULARY)).cuda()
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(1000):
    tokens = torch.randint(VOCABULARY, (16, 512)).cuda()
    logits = model(tokens)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

torch.save(model.state_dict(), "model.pt")
