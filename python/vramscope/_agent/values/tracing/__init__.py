"""Follows a placeholder that reached the host through the program's source, to see what it decides.

The program gets an ordinary number. A subclass of `float` could report its own uses, but would be lost in
`float()` and NumPy, and would break YAML, `torch.load` and every check of an exact type.

- `bytecode` finds the expression that a frame is evaluating.
- `source` parses and indexes a file, and `lines` says what the running line is for.
- `flow` follows a value through one, and `calls` knows what common functions do with their arguments.
"""
