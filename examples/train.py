"""An ordinary training loop. Try it with `vramscope run --gpu t4 --steps 3 -- python examples/train.py`."""

import argparse

import torch
from torch import nn

VOCABULARY, WIDTH = 32_000, 1024

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=16)
batch_size = parser.parse_args().batch_size

layer = nn.TransformerEncoderLayer(WIDTH, nhead=16, dim_feedforward=4 * WIDTH, batch_first=True)
body = nn.TransformerEncoder(layer, num_layers=6)
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), body, nn.Linear(WIDTH, VOCABULARY)).cuda()
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(1000):
    tokens = torch.randint(VOCABULARY, (batch_size, 512)).cuda()
    logits = model(tokens)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

torch.save(model.state_dict(), "model.pt")
