"""Provides stubs for flash-attn, which cannot be built without a GPU's toolchain, and for kernels of the Hub.

A stub is provided only to a program that would fail without it. One that has another path takes that path, as
it would on any machine without the package.

- `packages` makes the stubs importable, and `fallbacks` tells whether the program can do without them.
- `models` serves transformers, which looks for the package and gives up without ever importing it.
- `reloading` shows a stub to the modules of transformers that were imported without it.
- `hub_kernels` serves the `kernels` package.
- `stubs` makes the allocations, and `reports` says so.
"""
