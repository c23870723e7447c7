"""Keeps the values of device tensors.

- `memory` reads and writes device bytes, and how far each can be trusted.
- `cpu` computes an operator's results with its CPU kernel.
- `ones` follows masks of ones that are too large to hold values.
- `placeholders` makes up the integers and booleans that would come from unknown floats.
- `leaning` has the placeholders that differ from one run of a program to the next.
"""
