"""Starts vramscope's agent in this interpreter, and then runs the `sitecustomize` that this one hides."""

import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(__file__)


def load(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [folder for folder in sys.path if folder != HERE]
# The agent has a name of its own, since the program may import another version of vramscope, or none.
load(importlib.util.spec_from_file_location("_vramscope", os.path.join(os.path.dirname(HERE), "__init__.py")))
importlib.import_module("_vramscope.start").start()
load(importlib.machinery.PathFinder.find_spec("sitecustomize"))
