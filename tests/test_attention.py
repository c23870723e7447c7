"""The stubs of flash-attn and of the Hub's kernels: what they allocate, and which programs get them."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
from conftest import TINY_LLAMA

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("flash_attn") is not None, reason="flash-attn is installed"
)

MIB = 1 << 20

MEASURE = """
import json, torch

# Its thread would let go of one test's gradients during the next.
torch.autograd.set_multithreading_enabled(False)

def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)

def measure(work):
    '''The result, the bytes that are still held, and the most that were.'''
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    result = work()
    stats = torch.cuda.memory_stats()
    return result, [stats[f"requested_bytes.all.{name}"] - before for name in ("current", "peak")]

def both_passes(attend, *inputs):
    out, forward = measure(lambda: attend(*inputs))
    gradient = torch.empty_like(out)
    return forward + measure(lambda: torch.autograd.grad(out, inputs, gradient))[1]

def starts(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")
"""

LLAMA = f"""
import json, torch, transformers

def build(attention, kind="llama", **changes):
    settings = {{key: value for key, value in {TINY_LLAMA}.items() if key != "model_type"}}
    config = transformers.AutoConfig.for_model(kind, **settings, **changes)
    options = dict(attn_implementation=attention) if attention else dict()
    return transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16, **options).cuda()

def peak(model, **inputs):
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    return torch.cuda.max_memory_allocated() - before

tokens = torch.ones(2, 2048, dtype=torch.long, device="cuda")
mask = torch.ones_like(tokens)
mask[0, :1024] = 0
"""
WITHOUT_KERNELS = "import sys; sys.modules['kernels'] = None\n"


def messages(outcome, words):
    return [caveat for caveat in outcome.run["caveats"] if words in caveat["message"]]


def fits(outcome):
    assert outcome.run["verdict"] == "fits", outcome.stderr[-3000:]
    return outcome


def needs(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")


def test_version_2_allocates_what_pytorchs_own_build_of_it_does(cli):
    source = """
from flash_attn import flash_attn_func, flash_attn_varlen_func

def pytorchs(q, k, v, cu_q, cu_k, queries, keys):
    return torch.ops.aten._flash_attention_forward(q, k, v, cu_q, cu_k, queries, keys, 0.0, False, False)[0]

pairs = {}
for name, (batch, queries, keys, heads, size) in {
    "training": (4, 1000, 1000, 32, 128), "grouped": (4, 1000, 1000, 8, 128), "odd": (4, 512, 512, 8, 40),
    "split keys": (1, 100, 9000, 32, 64), "decoding": (2, 1, 20000, 8, 128),
}.items():
    inputs = halves(batch, queries, 32, size), *(halves(batch, keys, heads, size) for _ in "kv")
    real = both_passes(lambda *qkv: pytorchs(*qkv, None, None, queries, keys), *inputs)
    pairs[name] = both_passes(flash_attn_func, *inputs), real
inputs = halves(3000, 32, 128), halves(3000, 8, 128), halves(3000, 8, 128)
lengths = *[starts(0, 100, 2000, 3000)] * 2, 1900, 1900
pairs["varlen"] = [
    both_passes(lambda *qkv: attend(*qkv, *lengths), *inputs) for attend in (flash_attn_varlen_func, pytorchs)
]
if torch.__version__ < "2.7":
    # Its build is of an older release, which pads the softmax's sums to the longest sequence.
    del pairs["varlen"]
print(json.dumps(pairs))
"""
    outcome = fits(cli.run(MEASURE + source))
    for name, (stub, real) in outcome.printed.items():
        assert stub == pytest.approx(real, abs=64), name
    (caveat,) = messages(outcome, "flash-attn 2 is not installed")
    assert (caveat["kind"], caveat.get("decisive")) == ("estimated", None)


def test_the_other_forms_allocate_what_the_source_shows(cli):
    source = """
import flash_attn as two, flash_attn_interface as three
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.layers.rotary import apply_rotary_emb
q, k, v, cu = halves(2, 1000, 8, 128), halves(2, 1000, 2, 128), halves(2, 1000, 2, 128), starts(0, 1000, 2000)
mask = (torch.arange(1000) < torch.tensor([[250], [1000]])).cuda()
cache, token = halves(1, 4096, 2, 128), halves(1, 1, 8, 128)
print(json.dumps({
    "qkv": both_passes(two.flash_attn_qkvpacked_func, halves(2, 1000, 3, 8, 128)),
    "kv": both_passes(
        lambda *each: two.flash_attn_varlen_kvpacked_func(*each, cu, cu, 1000, 1000),
        halves(2000, 8, 128), halves(2000, 2, 8, 128),
    ),
    "odd": both_passes(two.flash_attn_func, *[halves(8, 1024, 8, 60) for _ in "qkv"]),
    "deterministic": both_passes(lambda *qkv: two.flash_attn_func(*qkv, deterministic=True), q, k, v),
    "three": both_passes(lambda *qkv: three.flash_attn_func(*qkv, causal=True), q, k, v),
    "three varlen": both_passes(
        lambda *qkv: three.flash_attn_varlen_func(*qkv, cu, cu, 1000, 1000, causal=True),
        *(each.flatten(0, 1) for each in (q, k, v)),
    ),
    "rotary": both_passes(lambda x: apply_rotary_emb(x, token, token), q),
    "padding": measure(lambda: pad_input(*unpad_input(q, mask)[:2], 2, 1000).shape),
    "starts": unpad_input(q, mask)[2].tolist(),
    "caches": [
        measure(lambda: each.flash_attn_with_kvcache(token, cache, cache, num_splits=16))[1][1]
        for each in (two, three)
    ],
}))
"""
    found = fits(cli.run(MEASURE + source)).printed
    q, k, lse = 2000 * 8 * 128 * 2, 2000 * 2 * 128 * 2, 2000 * 8 * 4
    assert found["qkv"] == [q + lse + 16, q + lse + 16, 3 * q - lse - 16, 3 * q + 2048 * 8 * 129 * 4]
    assert found["kv"][3] == 3 * q + (2000 + 2 * 128) * 8 * 129 * 4
    assert found["odd"][0] == 4 * 8192 * 8 * 64 * 2 + 8192 * 8 * 4 + 16
    # The H100 has 132 multiprocessors, so 9 for each of the 16 heads.
    assert found["deterministic"][3] == 3 * q + 2 * k + 2048 * 8 * (1 + 9 * 128) * 4
    semaphores = 16 * 2 * 8 * 4
    assert found["three"][0] == q + lse
    assert found["three"][3] == q + 2 * k + 2048 * (8 * 130 + 2 * 2 * 128) * 4 + semaphores
    assert found["three varlen"][3] == q + 2 * k + (2176 * 8 * 130 + 2304 * 2 * 2 * 128) * 4 + semaphores
    assert found["rotary"] == [q] * 4
    assert found["starts"] == [0, 250, 1250]
    assert found["padding"] == [[2, 1000, 8, 128], [0, pytest.approx(q * (1 + 1250 / 2000), rel=0.01)]]
    assert found["caches"] == pytest.approx([8 * (128 * 2 + 4 + 16 * 129 * 4)] * 2, abs=16)


@pytest.mark.parametrize(
    ("gpu", "module", "dtype", "words"),
    [
        ("t4", "flash_attn", "float16", "needs an Ampere GPU"),
        pytest.param("h100", "flash_attn", "float32", "takes fp16 and bf16", marks=pytest.mark.slow),
        pytest.param("b200", "flash_attn_interface", "bfloat16", "newer than Hopper", marks=pytest.mark.slow),
    ],
)
def test_what_flash_attn_refuses_gets_no_verdict(cli, gpu, module, dtype, words):
    source = f"""
import torch, {module}
q = torch.empty(1, 8, 2, 64, dtype=torch.{dtype}, device="cuda")
{module}.flash_attn_func(q, q, q)
"""
    outcome = cli.run(source, gpu=gpu)
    assert outcome.run["verdict"] == "unknown"
    assert words in outcome.headline


PROBES = """
import contextlib, importlib, importlib.util, json, sys

def load():
    from flash_attn import flash_attn_func

found = [importlib.util.find_spec("flash_attn") is not None]
for attempt in (load, lambda: importlib.import_module("flash_attn.layers"), lambda: __import__("layers")):
    try:
        attempt()
        found.append(True)
    except Exception:
        found.append(False)
with contextlib.suppress(ImportError):
    import flash_attn
print(json.dumps([*found, "flash_attn" in sys.modules]))
"""


def test_a_program_that_can_do_without_it_does_so_and_is_told(cli):
    cli.write("layers.py", "import flash_attn")
    outcome = cli.run(PROBES + "import torch; torch.empty(100 << 30, dtype=torch.uint8, device='cuda')")
    assert outcome.printed == [False] * 5
    assert outcome.run["verdict"] == "oom"
    assert "VRAMSCOPE_FLASH_ATTN=2" in outcome.headline


@pytest.mark.slow
def test_the_variable_says_that_the_real_machine_has_it(cli):
    cli.write("layers.py", "import flash_attn")
    assert cli.run(PROBES, env={"VRAMSCOPE_FLASH_ATTN": "2"}).printed == [True] * 5
    assert (
        "No module named 'flash_attn'"
        in cli.run("import flash_attn", env={"VRAMSCOPE_FLASH_ATTN": "off"}).stderr
    )
    assert "Set it to 2, 3" in cli.run("pass", env={"VRAMSCOPE_FLASH_ATTN": "yes"}).stderr


@pytest.mark.slow
def test_a_handler_that_gives_up_is_no_fallback(cli):
    source = """
import importlib.metadata, importlib.util, json, sys
try:
    import flash_attn
except ImportError:
    sys.exit("Install flash-attn.")
try:
    import flash_attn.ops.fused_dense
except ImportError as error:
    missing = str(error)
print(json.dumps([flash_attn.__version__, importlib.metadata.version("flash-attn"), missing]))
"""
    assert cli.run(source).printed == [
        "2.8.3",
        "2.8.3",
        "vramscope's stub of flash-attn has no module flash_attn.ops.fused_dense",
    ]


def test_the_loss_keeps_no_probabilities_and_can_overwrite_the_logits(cli):
    source = """
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
logits, labels = halves(128, 4096), torch.zeros(128, dtype=torch.long, device="cuda")
print(json.dumps([
    both_passes(lambda x: cross_entropy_loss(x, labels, inplace_backward=is_in_place)[0], logits)
    for is_in_place in (False, True)
]))
"""
    outcome = fits(cli.run(MEASURE + source))
    # Each row has a loss, a sum and a z-loss. The last is dropped at once, but gets a gradient of zeros.
    assert outcome.printed == [[1024, 1536, MIB - 512, MIB + 512], [1024, 1536, -512, 512]]
    assert messages(outcome, "a stub made the allocations")


def test_a_library_that_went_without_is_flagged_once_the_program_needs_the_package(cli):
    cli.write("site-packages/losses.py", "try:\n    import flash_attn\nexcept ImportError:\n    pass")
    env = {"PYTHONPATH": str(cli.folder / "site-packages")}
    source = "import losses, torch; torch.ones(1, device='cuda')"
    assert not messages(fits(cli.run(source, env=env)), "went on without it")
    assert messages(fits(cli.run(source + "; import flash_attn", env=env)), "went on without it")


def test_an_installed_package_is_the_one_that_is_used(cli):
    cli.write("flash_attn/__init__.py", "__version__ = 'mine'")
    source = "import flash_attn, json; print(json.dumps(flash_attn.__version__))"
    assert cli.run(source, env={"VRAMSCOPE_FLASH_ATTN": "2"}).printed == "mine"


@pytest.mark.slow
def test_scratch_space_that_barely_fits_is_in_the_headline(cli):
    source = """
from flash_attn import flash_attn_func
q = halves(16, 8192, 32, 128)
out = flash_attn_func(q, q, q)
filler = torch.empty(torch.cuda.mem_get_info()[0] - (7680 << 20), dtype=torch.uint8, device="cuda")
out.backward(torch.empty_like(out))
"""
    outcome = cli.run(MEASURE + source)
    assert outcome.run["verdict"] == "tight"
    assert "estimated the scratch space of attention" in outcome.headline


@pytest.mark.slow
@pytest.mark.parametrize("module", ["flash_attn", "flash_attn_interface"])
def test_it_compiles_as_one_graph(cli, module):
    source = f"""
from {module} import flash_attn_func
attend = lambda *qkv: flash_attn_func(*qkv, causal=True)
inputs = halves(4, 1024, 32, 128), halves(4, 1024, 8, 128), halves(4, 1024, 8, 128)
print(json.dumps([both_passes(f, *inputs) for f in (attend, torch.compile(attend, fullgraph=True))]))
"""
    outcome = fits(cli.run(MEASURE + source))
    eager, compiled = outcome.printed
    assert compiled == pytest.approx(eager, rel=0.01)
    assert messages(outcome, "is not installed, so a stub")


@pytest.mark.parametrize("version", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_transformers_trains_and_generates_with_padded_and_packed_batches(cli, version):
    if version == 3:
        pytest.importorskip("transformers", minversion="4.53")
    source = f"""
from transformers.utils import is_flash_attn_2_available
eager = peak(build("eager"), input_ids=tokens)
assert "flash_attn" not in sys.modules
model = build("flash_attention_{version}")
assert is_flash_attn_2_available() == {version == 2}
positions = torch.arange(2048, device="cuda").repeat(2)[None]
peaks = [
    peak(model, input_ids=tokens),
    peak(model, input_ids=tokens, attention_mask=mask),
    peak(model, input_ids=tokens.view(1, -1), position_ids=positions),
]
generated = model.generate(tokens, attention_mask=mask, max_new_tokens=3)
print(json.dumps([eager, peaks, generated.shape[1]]))
"""
    outcome = fits(cli.run(WITHOUT_KERNELS + LLAMA + source))
    eager, peaks, length = outcome.printed
    # Each of the 2 layers of the eager model keeps 2 x 8 x 2048 x 2048 scores, in 6 bytes each.
    assert eager - max(peaks) > 768 * MIB
    assert max(peaks) - min(peaks) < 16 * MIB
    assert length == 2051
    assert bool(messages(outcome, "looked for flash-attn 2")) == (version == 3)
    assert messages(outcome, f"flash-attn {version} is not installed")


@pytest.mark.slow
def test_a_model_that_was_imported_earlier_gets_it_unless_the_program_has_a_fallback(cli):
    source = """
from transformers.models.gpt_neo import modeling_gpt_neo
neo = dict(kind="gpt_neo", num_layers=2, attention_types=[[["global"], 2]])
try:
    first = build("flash_attention_2", **neo)
except ImportError:
    first = None
peak(build("flash_attention_2", **neo), input_ids=tokens)
print(json.dumps(first is None))
"""
    outcome = fits(cli.run(WITHOUT_KERNELS + LLAMA + source))
    assert outcome.printed is True
    assert messages(outcome, "went on without it")
    assert messages(outcome, "so a stub made the allocations")


@pytest.mark.slow
def test_a_models_own_code_may_need_it(cli):
    cli.write(
        "model/config.json", json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    code = """
import flash_attn, transformers
class Config(transformers.PretrainedConfig):
    release = flash_attn.__version__
"""
    cli.write("model/own.py", code)
    source = """
import json, transformers
print(json.dumps(transformers.AutoConfig.from_pretrained("model", trust_remote_code=True).release))
"""
    assert cli.run(source, "--offline").printed == "2.8.3"


@pytest.mark.slow
def test_the_hubs_kernels_are_not_fetched(cli):
    needs("kernels")
    source = """
names = [f"kernels-community/{name}" for name in ("flash-attn2", "flash-attn3@main", "vllm-flash-attn3")]
names = ["sdpa", "flash_attention_2", *names]
peaks = [peak(build(name), input_ids=tokens, attention_mask=mask) for name in names]
build("sdpa").save_pretrained("model")
model = transformers.AutoModelForCausalLM.from_pretrained("model", use_kernels=True, device_map=0).train()
print(json.dumps([*peaks, peak(model, input_ids=tokens), peak(build("sdpa"), input_ids=tokens)]))
"""
    outcome = fits(cli.run(LLAMA + source, "--offline", env={"USE_HUB_KERNELS": "1"}))
    masked, flash, *from_hub, with_kernels, plain = outcome.printed
    assert from_hub == pytest.approx([flash] * 3, rel=0.001)
    # SDPA builds a mask for a padded batch, so a fall back on it would show.
    assert 0 < flash < masked - 2 * 2048 * 2048 * 2
    assert with_kernels == pytest.approx(plain, rel=0.001)
    for name in ("flash-attn2", "flash-attn3", "vllm-flash-attn3"):
        assert messages(outcome, f"kernels-community/{name} was not fetched")
    assert messages(outcome, "kernels-community/liger-kernels")


@pytest.mark.slow
@pytest.mark.parametrize("is_in_the_config", [False, True])
def test_fit_takes_it_from_the_flag_or_the_config(cli, is_in_the_config):
    sizes = "--mode", "train", "--batch", 2, "--length", 2048
    if is_in_the_config:
        flash = cli.fit({**TINY_LLAMA, "attn_implementation": "flash_attention_2"}, *sizes)
    else:
        flash = cli.fit(TINY_LLAMA, "--attention", "flash_attention_2", *sizes)
    assert messages(fits(flash), "the source of flash-attn 2")
    sdpa = cli.fit(TINY_LLAMA, *sizes)
    assert flash.device["peak_allocated"] == pytest.approx(sdpa.device["peak_allocated"], rel=0.05)


@pytest.mark.slow
def test_trls_script_runs_under_accelerate_with_fsdp2_on_eight_ranks(cli, hub):
    needs("trl")
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    small = snapshot_download(hub("HuggingFaceTB/SmolLM2-135M-Instruct"), allow_patterns=["*.json", "*.txt"])
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(small, num_hidden_layers=2))
    model.save_pretrained(cli.folder / "model")
    AutoTokenizer.from_pretrained(small).save_pretrained(cli.folder / "model")
    cli.write("data/train.jsonl", "".join(json.dumps({"text": "word " * n}) + "\n" for n in range(300, 428)))
    trl = Path(importlib.util.find_spec("trl").origin).parent
    outcome = cli(
        *("run", "--gpu", "h100", "--world-size", 8, "--offline", "--json", cli.report, "--"),
        *(Path(sys.executable).with_name("accelerate"), "launch"),
        *("--config_file", trl / "accelerate_configs/fsdp2.yaml", trl / "scripts/sft.py"),
        *("--model_name_or_path", "model", "--dataset_name", "data", "--output_dir", "out"),
        *("--attn_implementation", "flash_attention_2", "--packing"),
        *("--per_device_train_batch_size", 2, "--max_steps", 2),
        env={"USE_HUB_KERNELS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    assert fits(outcome).run["steps"] == 2
    assert messages(outcome, "the source of flash-attn 2")
    # Adam keeps two floats for each parameter of this rank's eighth.
    assert outcome.device["at_peak"]["optimizer"] == pytest.approx(model.num_parameters() * 8 / 8, rel=0.05)


def test_flash_attn_3_has_its_new_name_too(cli):
    source = """
        import torch
        from flash_attn_3 import flash_attn_interface
        q = torch.empty(2, 128, 4, 64, device="cuda", dtype=torch.half)
        print(list(flash_attn_interface.flash_attn_func(q, q, q).shape))
    """
    outcome = cli.run(source)
    assert outcome.printed == [2, 128, 4, 64]
    assert "flash-attn 3 is not installed" in str(outcome.caveats("estimated"))
