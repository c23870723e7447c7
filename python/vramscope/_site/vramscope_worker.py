"""Starts a worker: `python vramscope_worker.py ROLE [REQUEST...]`."""

import importlib
import os
import sys
import types

# A benchmark runs with nothing preloaded, so `sitecustomize` has not named the package.
if "_vramscope" not in sys.modules:
    package = sys.modules["_vramscope"] = types.ModuleType("_vramscope")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]

# A process that `multiprocessing` spawns runs this script again, under another name.
if __name__ == "__main__":
    importlib.import_module("_vramscope._worker.main").main(*sys.argv[1:])
