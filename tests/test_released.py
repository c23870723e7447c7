"""What a release offered, and what its users stored, still works. `released/` has a folder for each."""

import json
import re
from pathlib import Path

import pytest
import vramscope

RELEASES = sorted(Path(__file__).with_name("released").iterdir())
REPORTS = [report for release in RELEASES for report in sorted(release.glob("reports/*.json"))]


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


@pytest.mark.parametrize("stored", REPORTS, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_stored_report_opens_whole(cli, stored):
    opened = dict(leaves(json.loads(cli("explain", stored, "--json", "-").stdout)))
    expected = dict(leaves(json.loads(stored.read_text())))
    assert {path: opened.get(path) for path in expected} == expected


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_flag_name_and_card_is_still_there(cli, release):
    surface = json.loads((release / "surface.json").read_text())
    for command, flags in surface["flags"].items():
        assert set(flags) <= set(re.findall(r"--[\w-]+", cli(command, "--help").stdout)), command
    assert [name for name in surface["python"] if not hasattr(vramscope, name)] == []
    cards = json.loads(cli("gpus", "--json", "-").stdout)["gpus"]
    assert set(surface["cards"]) <= {card["id"] for card in cards}
