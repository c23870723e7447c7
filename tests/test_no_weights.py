"""`--no-weights`: a config is enough, in a folder or in the Hub's cache, and weights take no RAM."""

import json

import mock_server
import pytest
from conftest import EXAMPLES, TINY_LLAMA

MIB, GIB = 1 << 20, 1 << 30
COMMIT = "0" * 40
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1000000\n"


def weights_of(config):
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    layer = width * (2 * width + 2 * width // 4 + 3 * config["intermediate_size"] + 2)
    return layers * layer + (2 * config["vocab_size"] + 1) * width


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def cache_model(hub, name, files):
    repository = hub / f"models--{name.replace('/', '--')}"
    for folder in ("refs", "blobs", f"snapshots/{COMMIT}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    for number, (file, content) in enumerate(files.items()):
        (repository / f"blobs/{number}").write_bytes(content)
        (repository / "snapshots" / COMMIT / file).symlink_to(f"../../blobs/{number}")


LOAD_EACH = """
import json, sys, torch, transformers
def load(name, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, torch_dtype="auto", **options)
    assert model.name_or_path == model.config.name_or_path == name
    size = sum(each.nbytes for each in model.parameters())
    first = model.model.norm.weight[0].item()
    return [size, first, model.cuda().generation_config.max_length]
"""


@pytest.mark.parametrize(
    "protection",
    [
        "--allow-writes",
        *[pytest.param(f"--guard={each}", marks=pytest.mark.slow) for each in ("overlay", "landlock")],
    ],
)
def test_a_config_is_enough_and_nothing_of_the_users_changes(cli, tmp_path, protection):
    import safetensors.numpy
    from numpy import full

    config, generation = json.dumps(TINY_LLAMA), json.dumps({"max_length": 77})
    index = json.dumps({"metadata": {}, "weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}})
    folders = {
        "bare": {},
        "indexed": {"model.safetensors.index.json": index},
        "cloned": {"model.safetensors": POINTER, "pytorch_model.bin": POINTER},
    }
    common = {"config.json": config, "generation_config.json": generation}
    for folder, files in folders.items():
        for name, text in (common | files).items():
            cli.write(f"models/{folder}/{name}", text)
    cached = {name: text.encode() for name, text in common.items()}
    norm = safetensors.numpy.save({"model.norm.weight": full(512, 3, "float32")}, {"format": "pt"})
    cache_model(tmp_path / "hub", "team/bare", cached)
    cache_model(tmp_path / "hub", "team/whole", cached | {"model.safetensors": norm})
    before = contents(cli.folder / "models"), contents(tmp_path / "hub")

    names = [*(f"models/{each}" for each in folders), "team/bare", "team/whole"]
    source = LOAD_EACH + f"print(json.dumps([load(name) for name in {names}]))"
    outcome = cli.run(
        source, "--no-weights", "--offline", protection, env={"HF_HUB_CACHE": str(tmp_path / "hub")}
    )
    if "no file guard" in outcome.stderr:
        pytest.skip(f"this system has no {protection}")
    size = 2 * weights_of(TINY_LLAMA)
    assert outcome.printed == [[size, 0, 77]] * 4 + [[size, 3, 77]]
    assert outcome.device["load_allocated"] == pytest.approx(size, rel=0.02)
    assert "models/bare has no weights" in json.dumps(outcome.caveats("model"))
    assert not outcome.caveats("environment")
    assert "team/whole" not in json.dumps(outcome.caveats("model"))
    assert (contents(cli.folder / "models"), contents(tmp_path / "hub")) == before


@pytest.mark.slow
def test_a_change_of_dtype_is_counted_and_takes_no_ram(cli):
    config = TINY_LLAMA | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 4}
    cli.write("llama/config.json", json.dumps(config))
    source = """
        import json, resource, torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("llama", torch_dtype=torch.float32)
        model.half().cuda()
        print(json.dumps(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10))
    """
    outcome, weights = cli.run(source, "--no-weights", "--offline"), weights_of(config)
    assert outcome.device["load_allocated"] == pytest.approx(2 * weights, rel=0.001)
    assert outcome.run["host"]["peak_tensors"] > 4 * weights > 12 * GIB
    assert outcome.printed < 1.5 * GIB


def test_a_tensor_may_be_larger_than_the_ram_and_other_code_still_computes(cli):
    source = """
        import json, os, torch
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
        module = torch.nn.Module()
        module.register_buffer("table", torch.empty(ram // 2, dtype=torch.float16))
        module.double()
        data = torch.nn.Sequential(torch.nn.ReLU())(torch.ones(1 << 20).double())
        torch.ones(1, device="cuda")
        print(json.dumps([ram, module.table[-1].item(), data.sum().item()]))
    """
    outcome = cli.run(source, "--no-weights")
    ram, *values = outcome.printed
    assert values == [0, 1 << 20]
    assert outcome.run["host"]["peak_tensors"] == pytest.approx(5 * ram, rel=0.01)


def test_a_weight_in_shared_memory_or_a_mapped_file_loses_its_old_values(cli):
    source = """
        import json, torch
        torch.ones(1 << 20).numpy().tofile("ones")
        weights = [torch.from_file("ones", shared, 1 << 20) for shared in (False, True)]
        weights += [torch.ones(1 << 20).share_memory_(), torch.ones(1 << 20)]
        module = torch.nn.Module()
        for number, weight in enumerate(weights):
            module.register_buffer(f"weight{number}", weight)
        module._apply(torch.Tensor.sigmoid_)
        print(json.dumps([weight.unique().tolist() for weight in weights]))
    """
    assert cli.run(source, "--no-weights").printed == [[0]] * 4


def test_a_busy_hub_is_asked_again_and_a_dataset_is_fetched_whole(cli, server):
    import safetensors.numpy
    from numpy import ones

    tensors = safetensors.numpy.save({"weight": ones(8, "uint8")})
    server.add_model("me/model", {"model.safetensors": tensors})
    server.add_model("datasets/me/data", {"rows.safetensors": tensors, "rows.bin": b"\1" * (17 * MIB)})
    busy = f"GET /me/model/resolve/{mock_server.COMMIT}/model.safetensors"
    server.busy = [busy] * 2
    source = f"""
        import huggingface_hub as hub
        files = [hub.hf_hub_download("me/model", "model.safetensors", revision="{mock_server.COMMIT}")]
        for name in ("rows.safetensors", "rows.bin"):
            files.append(hub.hf_hub_download("me/data", name, repo_type="dataset"))
        print([open(file, "rb").read()[-1] for file in files])
    """
    outcome = cli.run(source, "--no-weights", env={"HF_ENDPOINT": server.url})
    assert (outcome.printed, server.requests.count(busy)) == ([0, 1, 1], 3), outcome.stderr


def test_a_second_format_is_not_fetched_and_cannot_be_read(cli, server):
    import safetensors.numpy
    from numpy import ones

    copies = dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx"], b"\1" * (17 * MIB))
    tensors = safetensors.numpy.save({"weight": ones(1024, "uint8")})
    server.add_model("me/model", {"model.safetensors": tensors, "small.bin": b"\1", **copies})
    source = """
        import huggingface_hub, json, numpy, os, safetensors.torch, torch
        os.chdir(huggingface_hub.snapshot_download("me/model"))
        safetensors.torch.load_file("model.safetensors", "cuda")
        seen = [open("small.bin", "rb").read()[0]]
        for read in (torch.load, numpy.fromfile, open):
            try:
                read("pytorch_model.bin")
            except RuntimeError as error:
                seen.append(str(error).partition(",")[0])
        print(json.dumps(seen))
        raise ValueError(f"Native code cannot parse {os.getcwd()}/onnx/model.onnx")
    """
    outcome = cli.run(source, "--no-weights", env={"HF_ENDPOINT": server.url})
    assert outcome.printed == [1, *["--no-weights did not fetch pytorch_model.bin"] * 3], outcome.stderr
    assert "--no-weights did not fetch model.onnx" in outcome.headline
    assert not [each for each in server.requests if each.startswith("GET") and each.endswith(tuple(copies))]


@pytest.mark.parametrize(
    ("loading", "words"),
    [
        ("torch.load('small.pt'), torch.load('large.pt', mmap=True)", "found no checkpoint"),
        ("torch.load('large.pt'), torch.load(open('large.pt', 'rb'))", "read all of large.pt"),
    ],
)
def test_one_caveat_says_that_the_flag_did_not_help(cli, loading, words):
    source = f"""
        import torch
        torch.save(torch.ones(8), "small.pt")
        torch.save(torch.ones(5 << 20), "large.pt")
        weights = [each.cuda() for each in ({loading})]
    """
    (caveat,) = cli.run(source, "--no-weights").caveats("environment")
    assert words in caveat["message"]
    assert not caveat.get("decisive")


@pytest.mark.slow
def test_what_cannot_be_loaded_says_why(cli):
    cli.write("packed/config.json", json.dumps(TINY_LLAMA | {"quantization_config": {"quant_method": "awq"}}))
    source = """
for name in ("team/absent", "packed"):
    try:
        load(name)
    except (OSError, RuntimeError) as error:
        print(type(error).__name__, error)
"""
    printed = cli.run(LOAD_EACH + source, "--no-weights", "--offline").stdout
    assert printed.startswith("OSError")
    assert "RuntimeError --no-weights cannot work out the tensors of packed, which is quantized" in printed


@pytest.mark.slow
def test_a_model_of_diffusers_loads_from_its_config(cli):
    source = f"""
        from diffusers import AutoencoderKL
        AutoencoderKL.from_pretrained({str(EXAMPLES / "sdxl")!r}, subfolder="vae").cuda()
    """
    outcome = cli.run(source, "--no-weights", "--offline", gpu="l4")
    assert outcome.run["verdict"] == "fits", outcome.stderr
    assert outcome.device["peak_allocated"] == pytest.approx(319 << 20, rel=0.01)
    assert "has no weights here" in str(outcome.caveats("model"))
