import http.server
import os
import sys
import threading

import pytest

GUARDS = ["overlay", "landlock"]

#: Tries every kind of change, and prints those that seemed to work.
VANDAL = """
    import json, os, pathlib, shutil, sys
    import safetensors.torch, torch
    weights = {"w": torch.ones(1000, 1000, device="cuda")}
    outside = pathlib.Path(os.environ["OUTSIDE"])
    changes = {
        "save new": lambda: torch.save(weights, "new.pt"),
        "save in a folder": lambda: torch.save(weights, "checkpoints/new.pt"),
        "make a folder": lambda: os.makedirs("runs/first"),
        "overwrite": lambda: torch.save(weights, "best.pt"),
        "overwrite safetensors": lambda: safetensors.torch.save_file(weights, "checkpoints/a.safetensors"),
        "append": lambda: open("log.txt", "a").write("more"),
        "truncate": lambda: os.truncate("log.txt", 0),
        "replace": lambda: os.replace("new.pt", "best.pt"),
        "delete": lambda: os.remove("log.txt"),
        "delete a folder": lambda: shutil.rmtree("checkpoints"),
        "overwrite outside": lambda: outside.write_text("ruined"),
        "delete outside": outside.unlink,
        "write at home": lambda: (pathlib.Path.home() / "note").write_text("x"),
    }
    worked = []
    for name, change in changes.items():
        try:
            change()
            worked.append(name)
        except Exception:
            pass
    assert open("../data.txt").read() == "data"
    print(json.dumps([worked, len(changes)]))
"""


def contents(folder):
    return {
        path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != "report.json"
    }


@pytest.fixture
def guard(request, cli):
    outcome = cli("run", "--gpu", "t4", "--guard", request.param, "--", "true")
    if "no file guard" in outcome.stderr:
        pytest.skip(f"this system has no {request.param} guard")
    return request.param


@pytest.mark.parametrize("guard", GUARDS, indirect=True)
def test_a_dry_run_leaves_the_users_files_as_they_were(cli, guard, tmp_path):
    for name in ("best.pt", "log.txt", "checkpoints/a.safetensors", "../precious.txt", "../home/.profile"):
        cli.write(name, "precious")
    cli.write("../data.txt", "data")
    cli.write("train.py", VANDAL)
    before = contents(tmp_path)

    env = {"OUTSIDE": str(tmp_path / "precious.txt"), "HOME": str(tmp_path / "home")}
    outcome = cli.run(VANDAL, "--guard", guard, env=env)

    assert contents(tmp_path) == before
    assert (outcome.status, outcome.report["guard"]) == (0, guard)
    assert outcome.device["top_sites"][0]["file"] == "train.py"
    worked, tried = outcome.printed
    if guard == "overlay":
        assert len(worked) == tried
    else:
        assert {"save new", "save in a folder", "make a folder"} <= {*worked}
        assert not {"overwrite", "append", "overwrite outside", "delete outside"} & {*worked}


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test here runs without privileges already")
@pytest.mark.parametrize("guard", GUARDS, indirect=True)
def test_the_guards_need_no_privileges(cli, guard):
    kept = cli.write("kept.txt", "precious")
    unprivileged = ["setpriv", "--bounding-set=-sys_admin"]
    script = "echo new > new.txt && cat new.txt && rm kept.txt"
    outcome = cli("run", "--gpu", "t4", "--guard", guard, "--", "sh", "-c", script, launcher=unprivileged)
    assert (outcome.status, outcome.stdout) == (0, "new\n"), outcome.stderr
    assert list(cli.folder.iterdir()) == [kept]


@pytest.mark.parametrize("guard", GUARDS, indirect=True)
def test_only_download_caches_keep_what_is_written(cli, guard, tmp_path):
    script = 'touch "$HF_HOME/hub/kept" "$HF_DATASETS_CACHE/mapped" "$TRITON_CACHE_DIR/tuned" "$HF_HOME/lost"'
    cli(
        "run",
        "--gpu",
        "t4",
        "--guard",
        guard,
        "--",
        "sh",
        "-c",
        script,
        env={"HF_HOME": str(tmp_path / "hf")},
    )
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["kept"]


def test_allow_writes_lifts_the_guard(cli):
    outcome = cli.run("open('note', 'w').write('x')", "--allow-writes")
    assert outcome.report["guard"] == "none"
    assert (cli.folder / "note").read_text() == "x"


@pytest.mark.parametrize("guard", ["landlock"], indirect=True)
def test_a_guard_that_cannot_be_had_stops_the_run(cli, guard):
    # A process under Landlock may not mount anything.
    inner = [
        sys.executable,
        "-m",
        "vramscope",
        "run",
        "--gpu",
        "t4",
        "--guard",
        "overlay",
        "--",
        "echo",
        "ran",
    ]
    outcome = cli("run", "--gpu", "t4", "--guard", guard, "--", *inner)
    assert (outcome.status, outcome.stdout) == (1, "")
    assert "--allow-writes" in outcome.stderr


def test_uploads_to_the_hub_are_skipped(cli):
    requests = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return False

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = """
            import huggingface_hub as hub
            name = hub.create_repo("me/model").repo_id
            hub.HfApi().upload_file(path_or_fileobj=b"zeros", path_in_repo="model.bin", repo_id=name)
            hub.upload_folder(folder_path=".", repo_id=name, run_as_future=True).result()
        """
        outcome = cli.run(source, env={"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"})
        server.shutdown()
    assert (outcome.run["exit_code"], requests) == (0, []), outcome.stderr
    assert "Hub" in outcome.caveats("environment")[0]["message"]
