"""Runs the published cases on the virtual GPU, and writes the table in docs/accuracy.md.

On a machine with a card, it runs each case on both the real card and a virtual one instead, and saves the
comparison. The status is 1 if a case did not come out as expected.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from . import (
    ROOT,
    UsageError,
    card,
    cases,
    comparison,
    measured,
    multi_card,
    outside,
    published,
    servers,
    stacks,
    steps,
    table,
)
from .runs import Runner


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/validate", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the cases whose id has a WORD")
    parser.add_argument(
        "--python", help="use this interpreter for every case, build nothing, and leave the table as it is"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--virtual", action="store_true", help="ignore the real card, if there is one")
    mode.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="where to save the comparison with the real card (default: a new file in results/)",
    )
    return parser.parse_intermixed_args()


def runner_for(python: str) -> Runner:
    """Uses the vramscope that is installed beside the interpreter, or else the one on PATH."""
    found = shutil.which(python)
    if found is None:
        raise UsageError(f"{python} is not a program. Pass --python an interpreter that has torch.")
    # Resolving links would leave the interpreter's virtual environment.
    interpreter = Path(os.path.abspath(found))
    vramscope = shutil.which("vramscope", path=interpreter.parent) or shutil.which("vramscope")
    if vramscope is None:
        raise UsageError(
            f"vramscope is neither beside {interpreter} nor on PATH. Install its wheel with pip."
        )
    return Runner(Path(vramscope), interpreter)


def validate(options: argparse.Namespace) -> bool:
    known, published_steps = cases.load(), steps.load()
    every_id = [*(case.id for case in known), outside.ID, *(step.id for step in published_steps)]
    every_id += measured.ids()
    ids = cases.select(
        [*every_id, *(case["id"] for case in [*multi_card.load(), *servers.load()])], options.words
    )
    served = [case for case in servers.load() if case["id"] in ids]
    clustered = [case for case in multi_card.load() if case["id"] in ids]
    read = [reading for reading in measured.load() if reading.id in ids]
    timed = [step for step in published_steps if step.id in ids]
    chosen, setups = [case for case in known if case.id in ids], outside.load() if outside.ID in ids else []
    if options.python:
        # The table's figures belong to the pinned libraries.
        runner, page = runner_for(options.python), None
    else:
        runner, page = Runner(stacks.TOOLS / "vramscope"), table.PAGE
        # A page without its markers should fail before the long build.
        table.split(table.PAGE)
        stacks.set_up_tools()

    real = None if options.virtual or not chosen else card.find(runner.interpreter(chosen[0].stack))
    if real:
        output = options.output or ROOT / "results" / time.strftime("validation-%Y%m%d-%H%M%S.json")
        return comparison.check(runner, chosen, real, output)
    if options.output:
        raise UsageError("--output saves a comparison with a real card, and PyTorch sees none. Leave it out.")
    results = [
        not chosen or published.check(runner, chosen, page),
        not setups or outside.check(runner, setups, page),
        not timed or steps.check(runner, timed, page),
        not clustered or multi_card.check(runner, clustered, page),
        not served or servers.check(runner, served, page),
        not read or measured.check_models(runner, read, page),
        measured.OPERATORS_ID not in ids or measured.check_operators(runner, page),
    ]
    return all(results)


def main() -> int:
    try:
        return 0 if validate(parse()) else 1
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
