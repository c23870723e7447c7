"""Models on the Hub, which is a server on loopback here."""

import json
import socket

import pytest
from conftest import TINY_LLAMA
from formats import AWQ
from huggingface_hub import constants, file_download
from mock_server import Handler, MockServer
from plans import plan_for, worded
from vramscope._worker import Refusal, hub, source

NAME = "some/model"
CONFIG = json.dumps(TINY_LLAMA).encode()


class Failing(Handler):
    """It fails each request whose path has one of the server's `failures` in it."""

    def answer(self):
        for part, (status, headers) in self.server.failures.items():
            if part in self.path:
                self.send_response(status)
                for header in {**headers, "Content-Length": "0"}.items():
                    self.send_header(*header)
                return self.end_headers()
        return super().answer()

    do_GET = do_HEAD = answer


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """Points this process and its children at a Hub, with an empty cache and no token."""

    def point(url):
        for name, value in {"HF_ENDPOINT": url, "HF_HOME": tmp_path / "home", "HF_TOKEN": ""}.items():
            monkeypatch.setenv(name, str(value))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        for module in (constants, file_download):
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    return point


@pytest.fixture
def server(point_at):
    with MockServer() as running:
        running.RequestHandlerClass, running.failures = Failing, {}
        running.add_model(NAME, {"config.json": CONFIG})
        point_at(running.url)
        yield running


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, ["is gated", "HF_TOKEN"]),
        (403, {"X-Error-Code": "GatedRepo"}, ["is gated", "Accept its terms"]),
        (401, {"X-Error-Code": "RepoNotFound"}, ["not on the Hub", "HF_TOKEN"]),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, ["not accept the token"]),
        (403, {}, ["forbids access", "HF_TOKEN"]),
        (429, {"Retry-After": "3000"}, ["rate limit", "Wait"]),
    ],
)
def test_a_refusal_by_the_hub_says_what_it_is(cli, server, status, headers, words):
    server.failures["/"] = (status, headers)
    cli.fit(NAME).assert_error(2, f"HTTP {status}", *words)


def test_a_hub_that_never_answers_is_given_up(point_at, monkeypatch):
    monkeypatch.setattr(hub, "ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(Refusal, match="did not answer in time"):
            source.find(NAME, None)


def test_a_revision_picks_its_files(server):
    server.pages[f"/{NAME}/resolve/v2/config.json"] = json.dumps({**TINY_LLAMA, "vocab_size": 9}).encode()
    assert source.find(NAME, "v2").config["vocab_size"] == 9
    assert not any("main" in request for request in server.requests)


def test_a_missing_revision_is_named(cli, server):
    server.failures["v3"] = (404, {"X-Error-Code": "RevisionNotFound"})
    cli.fit(NAME, "--revision", "v3").assert_error(2, "has no revision v3")


def test_a_model_that_is_not_in_the_cache_is_refused_offline(cli, server):
    cli.fit(NAME, env={"HF_HUB_OFFLINE": "1"}).assert_error(2, "not in the cache", "--offline")
    assert not server.requests


def test_the_cache_answers_for_a_hub_that_has_failed(server):
    fresh = plan_for(source.find(NAME, None))
    assert worded(fresh.facts) == worded(fresh.source.repository.staleness) == []
    server.failures["/"] = (429, {})
    plan = plan_for(source.find(NAME, None))
    assert (plan.family.task, worded(plan.facts)) == ("causal", [])
    (caveat,) = worded(plan.source.repository.staleness)
    assert all(words in caveat for words in ("config.json", "out of date", "HTTP 429"))


@pytest.mark.slow
def test_a_report_says_what_the_hub_left_unchecked(cli, server):
    server.add_model(NAME, {"config.json": json.dumps({**TINY_LLAMA, "quantization_config": AWQ}).encode()})
    source.find(NAME, None)
    server.failures["/"] = (429, {})
    caveats = str(cli.fit(NAME).caveats("model"))
    assert "may be out of date" in caveats
    assert "did not list the checkpoint's files" in caveats


def test_a_failed_fetch_does_not_change_the_task_in_silence(server):
    server.add_model(NAME, {"config.json": CONFIG, "modules.json": b"[]"})
    server.failures["modules.json"] = (429, {})
    (caveat,) = worded(plan_for(source.find(NAME, None)).facts)
    assert all(words in caveat for words in ("modules.json", "HTTP 429", "--task"))
    server.failures.clear()
    assert plan_for(source.find(NAME, None)).family.task == "embedding"


def test_a_pipeline_tells_a_missing_file_from_a_failed_fetch(server):
    files = {"model_index.json": b'{"_class_name": "FluxPipeline"}', "vae/config.json": b"{}"}
    server.add_model("some/pipeline", files | {"unet/config.json": b"{}"})
    # A mirror forbids the files that it lacks, too.
    server.failures = {"unet/": (403, {}), "prior/": (403, {})}
    found = source.find("some/pipeline", None)
    assert found.is_pipeline
    assert [found.read(f"{part}/config.json") for part in ("vae", "absent", "prior")] == [{}, None, None]
    with pytest.raises(hub.Unfetched, match=r"unet/config.json.*HTTP 403"):
        found.read("unet/config.json")


@pytest.mark.slow
def test_a_revision_picks_the_models_own_code(cli, server):
    code = b"""
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = {**TINY_LLAMA, "model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    server.pages[f"/{NAME}/resolve/v2/config.json"] = json.dumps(config).encode()
    server.pages[f"/{NAME}/resolve/v2/own.py"] = code
    outcome = cli.fit(NAME, "--revision", "v2", "--trust-remote-code")
    assert (outcome.run["verdict"], outcome.report["model"]["class"]) == ("fits", "OwnForCausalLM")
    assert not any("main" in request for request in server.requests)
