"""The lines that a report names are lines that the user can act on."""

import sys

import pytest

GIB = 1 << 30

LIBRARY = """
    import sys, torch
    def main():
        kept = []
        for _ in range(int(sys.argv[1])):
            batch = torch.empty(1, device="cuda")
            kept.append(batch.repeat(2**28))
"""
LIBRARY_LINE = ("tool/cli.py", 6)

# What pip writes for an entry point.
CONSOLE_SCRIPT = rf"""
    #!{sys.executable}
    # -*- coding: utf-8 -*-
    import re
    import sys
    from tool.cli import main
    if __name__ == '__main__':
        sys.argv[0] = re.sub(r'(-script\.pyw|\.exe)?$', '', sys.argv[0])
        sys.exit(main())
"""

COMPILED = """
    import torch
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty(1024, 1024, device="cuda"))
        def forward(self, x):
            return x @ self.weight
    model = torch.compile(torch.nn.Sequential(*[Block() for _ in range(12)]))
    kept = [model(torch.empty(16384, 1024, device="cuda")) for _ in range({calls})]
"""
COMPILED_LINE = ("train.py", 7)


def place(found):
    return found["file"], found["line"]


@pytest.fixture
def run_tool(cli):
    """Runs a command with the library `tool` installed."""
    packages = cli.write("env/lib/site-packages/tool/cli.py", LIBRARY).parent.parent
    cli.write("env/lib/site-packages/tool/__main__.py", "from tool.cli import main; main()")
    cli.write("env/bin/tool", CONSOLE_SCRIPT).chmod(0o755)

    def run(*command):
        flags = ["--gpu", "t4", "--snapshot", "snapshot.pickle", "--json", cli.report]
        return cli("run", *flags, "--", *command, env={"PYTHONPATH": str(packages)})

    return run


def test_a_tensor_subclass_leaves_the_line_to_its_caller(cli):
    source = """
        import torch
        class Tagged(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return super().__torch_function__(function, types, args, kwargs)
        kept = torch.empty(1, device="cuda").as_subclass(Tagged).repeat(2**20)
    """
    assert place(cli.run(source).device["top_sites"][0]) == ("train.py", 6)


def test_a_console_script_names_the_librarys_line_in_a_run_its_log_and_its_snapshot(cli, run_tool):
    outcome = run_tool("env/bin/tool", 20)
    (oom,) = outcome.run["ooms"]
    assert place(outcome.device["top_sites"][0]) == place(oom) == place(oom["growth"]) == LIBRARY_LINE

    log = cli("explain", cli.write("job.log", outcome.stderr), "--json", cli.report)
    assert place(log.run["ooms"][0]) == LIBRARY_LINE

    snapshot = cli("explain", "snapshot.pickle", "--json", cli.report)
    assert place(snapshot.device["top_sites"][0]) == place(snapshot.device["leaks"][0]) == LIBRARY_LINE


def test_a_library_that_is_run_as_a_module_names_its_own_line(run_tool):
    outcome = run_tool(sys.executable, "-m", "tool", 8)
    assert outcome.device["top_sites"][0] == {"file": "tool/cli.py", "line": 6, "bytes": 8 * GIB}
    assert [place(caveat) for caveat in outcome.caveats("climbing")] == [LIBRARY_LINE]


def test_a_script_of_the_users_keeps_its_line_even_in_bin(cli, run_tool):
    cli.write("bin/train", "import sys, tool.cli\nstatus = tool.cli.main()\nsys.exit(status)")
    (site,) = run_tool(sys.executable, "bin/train", 1).device["top_sites"]
    assert (place(site), place(site["within"][0])) == (("bin/train", 2), LIBRARY_LINE)


@pytest.mark.slow
def test_a_compiled_model_names_its_own_line_and_its_layers_are_no_growth(cli):
    outcome = cli.run(COMPILED.format(calls=1))
    sites = outcome.device["top_sites"]
    assert place(sites[0]) == COMPILED_LINE
    assert {site["file"] for site in sites} == {"train.py"}
    assert outcome.caveats("climbing") == []


@pytest.mark.slow
def test_a_compiled_model_that_runs_out_names_its_own_line(cli):
    outcome = cli.run(COMPILED.format(calls=40), gpu="l4")
    oom = outcome.run["ooms"][-1]
    assert oom["cause"] == "growth", outcome.stderr
    assert place(oom) == place(oom["growth"]) == COMPILED_LINE


def test_a_package_that_pip_put_in_any_folder_is_a_library(cli):
    cli.write("vendor/tool/__init__.py", "import torch\nmake = lambda: torch.empty(1 << 20, device='cuda')")
    cli.write("vendor/tool-1.0.dist-info/RECORD", "tool/__init__.py,sha256=a,60\n")
    outcome = cli.run("import tool\nheld = tool.make()", env={"PYTHONPATH": str(cli.folder / "vendor")})
    (site,) = outcome.device["top_sites"]
    assert (site["file"], site["line"], site["within"][0]["line"]) == ("train.py", 2, 2)


def test_code_that_was_run_from_a_string_is_named_only_if_it_is_the_program(cli):
    make = "import torch; kept = torch.empty(2**28, device='cuda')"
    assert "train.py:2" in cli.run(f"source = {make!r}\nexec(source)").stderr
    assert "<string>:1" in cli("run", "--gpu", "t4", "--", sys.executable, "-uc", make).stderr
