"""Runs the `main` of one of the agent's modules: `python vramscope_enter.py MODULE [ARGUMENT...]`."""

import importlib
import importlib.util
import os
import sys

# A benchmark runs with nothing preloaded, so `sitecustomize` has not loaded the package.
if "_vramscope" not in sys.modules:
    package = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    spec = importlib.util.spec_from_file_location("_vramscope", package)
    sys.modules["_vramscope"] = importlib.util.module_from_spec(spec)

importlib.import_module(f"_vramscope.{sys.argv[1]}").main(*sys.argv[2:])
