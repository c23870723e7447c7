"""Runs a notebook's cells in order: `python vramscope_notebook.py NOTEBOOK [ARGUMENT...]`.

Each cell is compiled under a name such as `train.ipynb:cell 3`, so reports and tracebacks name it.
"""

import ast
import asyncio
import inspect
import json
import linecache
import os
import sys
import types
from collections.abc import Callable


def read_cells(path: str) -> dict[str, str]:
    """The code cells, by their names. They are numbered among all the cells, from 1."""
    try:
        with open(path, "rb") as file:
            cells = json.load(file)["cells"]
        return {
            f"{os.path.abspath(path)}:cell {number}": "".join(cell["source"])
            for number, cell in enumerate(cells, 1)
            if cell["cell_type"] == "code"
        }
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        sys.exit(f"{path} cannot be read as a notebook ({error!r:.200}). Save it again in Jupyter.")


def translator(main: types.ModuleType) -> Callable[[str], str]:
    """IPython turns magics and shell commands into Python. Plain cells need no IPython."""
    try:
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config
    except ImportError:
        return str
    shell = InteractiveShell.instance(user_module=main, config=Config(HistoryManager={"enabled": False}))
    # There is no screen, so `%matplotlib` has no event loop to start.
    shell.enable_gui = lambda gui=None: None
    # It would drop a cell's leading blank lines, and so move the rest.
    return lambda cell: "\n" * (len(cell) - len(cell.lstrip("\r\n"))) + str(shell.transform_cell(cell))


def run(path: str) -> None:
    cells, main = read_cells(path), types.ModuleType("__main__")
    os.environ.setdefault("MPLBACKEND", "agg")
    # Jupyter starts a kernel in the notebook's folder.
    os.chdir(os.path.dirname(path) or ".")
    sys.path[0], sys.modules["__main__"] = os.getcwd(), main
    translate, kept = translator(main), []
    for name, cell in cells.items():
        source = translate(cell)
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        try:
            body = ast.parse(source, name).body
        except SyntaxError as error:
            if translate is str and (error.text or "").lstrip().startswith(("%", "!")):
                sys.exit(f"{name} has a magic, which needs IPython. Install it: pip install ipython")
            raise
        # Jupyter keeps the value that a cell shows, and so any tensors in it.
        last = body[-1] if body and not source.rstrip().endswith(";") else None
        shown = last.value if isinstance(last, ast.Expr) else None
        evaluate(ast.Module(body[:-1] if shown else body, []), name, "exec", main)
        kept.append(shown and evaluate(ast.Expression(shown), name, "eval", main))
        # `%%capture` swallows its cell's error.
        shell = vars(main).get("get_ipython", lambda: None)()
        if shell and shell.last_execution_result:
            shell.last_execution_result.raise_error()


def evaluate(tree: ast.Module | ast.Expression, name: str, mode: str, main: types.ModuleType) -> object:
    code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    result = eval(code, vars(main))
    return asyncio.run(result) if code.co_flags & inspect.CO_COROUTINE else result


if __name__ == "__main__":
    del sys.argv[0]
    run(sys.argv[0])
