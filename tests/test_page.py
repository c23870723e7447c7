"""The page, in headless Chromium."""

import json
import pickle
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest
from conftest import TINY_LLAMA

MARKUP = "<img src=x onerror=document.title='ran'><!--<script>"

#: Drags across the middle of the first chart, clicks the last box of the flame graph, and says what it saw.
PROBE = """<script>
addEventListener("load", () => setTimeout(() => {
  const seen = {canvases: document.querySelectorAll("canvas").length, images: document.images.length};
  const plot = plots[0], box = plot.over.getBoundingClientRect();
  const span = () => plot.scales.x.max - plot.scales.x.min;
  const mouse = (type, share) => plot.over.dispatchEvent(new MouseEvent(type, {
    bubbles: true, clientX: box.left + share * box.width, clientY: box.top + 9, movementX: 1}));
  const whole = span();
  mouse("mousemove", 0.25); mouse("mousedown", 0.25); mouse("mousemove", 0.75); mouse("mouseup", 0.75);
  const last = document.querySelector(".flame div:last-child");
  const place = last?.querySelector("b");
  if (place) seen.place = {text: place.textContent, cut: place.scrollWidth - place.clientWidth,
    room: last.getBoundingClientRect().right - place.getBoundingClientRect().right};
  last?.click();
  setTimeout(() => {
    seen.zoom = span() / whole;
    seen.highest = plot.data.slice(1).map((values) => values.reduce((a, b) => Math.max(a, b)));
    seen.clicked = last && last.clientWidth / last.parentNode.clientWidth;
    seen.background = getComputedStyle(document.body).backgroundColor;
    seen.text = document.body.innerText;
    seen.requests = performance.getEntriesByType("resource").length;
    document.body.textContent = "SEEN" + encodeURIComponent(JSON.stringify(seen));
  }, 50);
}, 50));
</script>"""


@pytest.fixture
def look(cli):
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")

    def at(page, *flags):

        probed = cli.folder / "probed.html"
        probed.write_text((cli.folder / page).read_text() + PROBE)
        options = ["--headless", "--no-sandbox", "--disable-gpu", "--virtual-time-budget=5000", "--dump-dom"]
        profile = f"--user-data-dir={cli.folder / 'browser'}"
        dom = subprocess.check_output(
            [browser, *options, profile, *flags, probed.as_uri()], text=True, timeout=90
        )
        return json.loads(unquote(re.search("<body>SEEN(.*?)</body>", dom)[1]))

    return at


def test_a_snapshots_page_keeps_its_peak_zooms_and_shows_markup_as_text(cli, look):
    trace = []
    for number in range(200_000):
        frames = [{"filename": f"a{MARKUP}{number % 2}.py", "name": "</script>", "line": 1}]
        block = {"addr": number, "size": 1 << 30 if number == 123_457 else 1 << 20}
        trace += [{"action": "alloc", **block, "frames": frames}, {"action": "free_completed", **block}]
    name = cli.folder / f"{MARKUP}.pickle"
    name.write_bytes(pickle.dumps({"segments": [], "device_traces": [trace]}))
    cli("explain", name.name, "--html", "page.html")

    seen = look("page.html")
    assert seen["text"].startswith("It peaked at 1.00 GiB")
    assert (seen["canvases"], seen["highest"][1], seen["images"], seen["requests"]) == (1, 1 << 30, 0, 0)
    assert seen["zoom"] == pytest.approx(0.5, abs=0.02)
    assert (f"{MARKUP}.pickle" in seen["text"], f"{MARKUP}1.py:1" in seen["text"]) == (True, True)
    assert look("page.html", "--blink-settings=preferredColorScheme=0")["background"] != seen["background"]


def test_a_narrow_box_of_the_flame_graph_keeps_its_file_and_line(cli, look):
    def allocation(address, size, file):
        frames = [{"filename": file, "name": "a_function_with_a_long_name", "line": 123}]
        return {"action": "alloc", "addr": address, "size": size << 20, "frames": frames}

    trace = [allocation(0, 75, "/large.py"), allocation(1, 25, "/a/long/path/of/folders/" * 3 + "model.py")]
    (cli.folder / "narrow").write_bytes(pickle.dumps({"segments": [], "device_traces": [trace]}))
    cli("explain", "narrow", "--html", "page.html")
    place = look("page.html")["place"]
    assert (place["text"], place["cut"], place["room"] > -1) == ("model.py:123", 0, True)


def test_a_runs_page_has_its_timeline_and_its_flame_graph(cli, look):
    source = (
        "import torch\nsmall = torch.ones(1 << 20, device='cuda')\nlarge = torch.ones(1 << 24, device='cuda')"
    )
    outcome = cli.run(source, "--html", "page.html")
    seen = look("page.html")
    peaks = [outcome.device["peak_reserved"], outcome.device["peak_allocated"]]
    capacity = outcome.device["capacity"]
    assert seen["highest"] == [*peaks, capacity, capacity - outcome.device["context"]]
    assert seen["clicked"] > 0.99


def test_a_sweeps_page_has_its_curves_and_its_grid(cli, look):
    outcome = cli.fit(TINY_LLAMA, "--batch", "1,4096", "--length", "64,2k", "--html", "page.html", gpu="t4")
    seen = look("page.html")
    assert seen["highest"][-2] == outcome.report["gpu"]["capacity"]
    assert (seen["canvases"], "Estimated tokens a second" in seen["text"]) == (2, True)
    assert re.search(r"batch 4096\s+fits .*\s+oom needs", seen["text"])
