"""Runs the `main` of one of the agent's modules: `python vramscope_enter.py MODULE [ARGUMENT...]`."""

import importlib
import sys

importlib.import_module(f"_vramscope.{sys.argv[1]}").main(*sys.argv[2:])
