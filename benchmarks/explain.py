"""`explain` against merely loading the same snapshot in Python; how it scales; and the page that it makes.

Making the snapshot of ten million events takes some 8 GiB of RAM. Opening the page needs Chromium.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from timing import VRAMSCOPE, compare, judge

MILLION = 1_000_000
LOAD = "import os, pickle, sys; kept = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"
CHROMIUM = ("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom")


def main(folder: Path) -> bool:
    small, large, page = folder / "small.pickle", folder / "large.pickle", folder / "page.html"
    for events, path in ((MILLION, small), (10 * MILLION, large)):
        subprocess.run(
            [sys.executable, Path(__file__).with_name("snapshots.py"), str(events), path], check=True
        )
    subprocess.run([VRAMSCOPE, "explain", small, "--html", page], check=True, stdout=subprocess.DEVNULL)
    costs = compare(
        {
            "pickle": [sys.executable, "-c", LOAD, small],
            "small": [VRAMSCOPE, "explain", small],
            "large": [VRAMSCOPE, "explain", large],
            "page": ["sh", "-c", '"$@" 2>/dev/null', "sh", *CHROMIUM, page.as_uri()],
            "blank": ["sh", "-c", '"$@" 2>/dev/null', "sh", *CHROMIUM, "about:blank"],
        }
    )
    ours, theirs, tenfold = costs["small"], costs["pickle"], costs["large"]
    print(f"pickle loads the {small.stat().st_size / MILLION:.0f} MB in {theirs.seconds:.1f} s.")
    verdicts = [
        judge("time", 100 * ours.seconds / theirs.seconds, "% of pickle.load", at_most=100 / 8),
        judge("memory", 100 * ours.memory / theirs.memory, "% of pickle.load", at_most=33),
        judge("time for ten times the events", tenfold.seconds / ours.seconds, " times", at_most=10),
        judge("memory for ten times the events", tenfold.memory / ours.memory, " times", at_most=10),
        judge("the page's size", page.stat().st_size / MILLION, " MB", at_most=10),
        judge(
            "opening it, beyond a blank one", costs["page"].seconds - costs["blank"].seconds, " s", at_most=2
        ),
    ]
    return all(verdicts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
