"""The Python package has no import cycle, and no layer imports one above it."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "python/vramscope"
#: What each layer may import besides itself. The public API is all the rest, and may import any of them.
BELOW = {"_protocol": set(), "_agent": {"_protocol"}, "_worker": {"_protocol", "_agent"}}


def name_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(file): file for file in PACKAGE.rglob("*") if file.suffix in (".py", ".pyi")}


def imports_of(file):
    """The package's modules that a file imports, even inside a function or only for their types."""
    folder = file.relative_to(PACKAGE.parent).parent.parts
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = folder[: len(folder) + 1 - node.level] if node.level else ()
            source = ".".join(filter(None, [*above, node.module]))
            for each in node.names:
                yield name if (name := f"{source}.{each.name}") in FILES else source


IMPORTS = {name: {*imports_of(file)} & FILES.keys() - {name} for name, file in FILES.items()}


def layer_of(module):
    return [*module.split("."), None][1]


def test_there_is_no_import_cycle():
    try:
        graphlib.TopologicalSorter(IMPORTS).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_imports_only_those_below_it(layer):
    imports = [(name, each) for name in IMPORTS if layer_of(name) == layer for each in IMPORTS[name]]
    assert imports
    assert [(name, each) for name, each in imports if layer_of(each) not in {layer, *BELOW[layer]}] == []
