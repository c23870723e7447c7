import csv

import pytest
import transformers
from conftest import ROOT, TINY_LLAMA

#: transformers 5 keeps a second copy of the rotary frequencies, which takes one block of 512 bytes.
SECOND_ROTARY_BUFFER = 512 * (int(transformers.__version__.split(".")[0]) >= 5)


def test_llama_loads_to_the_byte_of_a_real_a100(cli):
    outcome = cli.fit(ROOT / "validation/configs/Llama-3.1-8B.json")
    assert outcome.device["load_allocated"] == 16_060_523_008 + SECOND_ROTARY_BUFFER
    assert outcome.report["model"]["parameters"] == 8_030_261_248


@pytest.mark.slow
def test_tied_weights_load_as_from_pretrained_loads_them(cli, hub):
    name = hub("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    loaded = cli.run(f"""
        import torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("{name}", torch_dtype=torch.bfloat16)
        model.to("cuda")
        print(torch.cuda.memory_allocated())
    """)
    assert cli.fit(name).device["load_allocated"] == loaded.printed == 269_053_952 + SECOND_ROTARY_BUFFER
    assert loaded.device["load_allocated"] == loaded.printed


PLAIN_SCRIPTS = {
    "forward": "with torch.no_grad(): model.eval()(**inputs)",
    "forward-grad": "model.eval()(**inputs)",
    "train": (
        "optimizer = torch.optim.AdamW(model.parameters())\n"
        "for _ in range(3):\n"
        "    model(**inputs, labels=ids).loss.backward(); optimizer.step(); optimizer.zero_grad()"
    ),
}


@pytest.mark.parametrize("mode", ["forward", pytest.param("forward-grad", marks=pytest.mark.slow), "train"])
def test_a_mode_takes_what_a_plain_script_takes(cli, mode):
    config = {**TINY_LLAMA, "tie_word_embeddings": mode == "forward"}
    fitted = cli.fit(config, "--mode", mode, "--batch", 4, "--length", "1k")
    script = cli.run(
        "import torch, transformers\n"
        "config = transformers.AutoConfig.from_pretrained('.')\n"
        "model = transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16).cuda()\n"
        "ids = torch.randint(8000, (4, 1024)).cuda()\n"
        "inputs = {'input_ids': ids, 'attention_mask': torch.ones_like(ids)}\n" + PLAIN_SCRIPTS[mode],
        gpu="a100-80gb",
    )
    for figure in ("load_allocated", "peak_allocated", "peak_reserved", "at_peak"):
        assert fitted.device[figure] == script.device[figure], figure
    assert fitted.run["caveats"] == []
    # Only `fit` was told that the graph is kept on purpose.
    assert [each["kind"] for each in script.run["caveats"]] == ["avoidable"] * (mode == "forward-grad")


def test_each_cell_of_a_sweep_has_a_fresh_allocator(cli):
    flags = ("--capacity", "2GiB", "--dtype", "fp32", "--attention", "eager")
    sweep = cli.fit(TINY_LLAMA, *flags, "--batch", "64,1", "--length", "2k,128", "--csv", "-")
    runs = sweep.report["runs"]
    assert [(run["batch"], run["length"], run["verdict"]) for run in runs] == [
        (64, 2048, "oom"),
        (1, 2048, "fits"),
        (64, 128, "fits"),
        (1, 128, "fits"),
    ]
    assert sweep.status == 0
    rows = list(csv.DictReader(sweep.stdout.splitlines()))
    assert [int(row["peak_reserved"]) for row in rows] == [run["devices"][0]["peak_reserved"] for run in runs]
    assert runs[-1] == cli.fit(TINY_LLAMA, *flags, "--length", 128).run


def test_what_does_not_fit_says_how_much_it_needs(cli):
    example = ROOT / "examples/llama-3.1-8b.json"
    roomy = cli.fit(example, "--mode", "train", "--capacity", "500GiB", gpu="t4").device
    outcome = cli.fit(example, "--mode", "train", "--no-suggestions", gpu="t4")
    assert (outcome.status, outcome.run["verdict"]) == (3, "oom")
    assert outcome.run["needed_at_least"] == roomy["peak_allocated"] + roomy["context"]
    assert outcome.device["load_allocated"] == roomy["load_allocated"]
    assert "Does not fit on one Tesla T4" in outcome.stdout
    for assumed in ("--batch 1", "--length 512", "--dtype bfloat16", "--attention sdpa", "AdamW"):
        assert assumed in outcome.stdout


def test_a_memory_fraction_is_a_limit(cli):
    outcome = cli.fit(TINY_LLAMA, "--batch", 64, "--memory-fraction", 0.002, "--no-suggestions")
    assert (outcome.status, outcome.run["ooms"][-1]["cause"]) == (3, "limit")
    assert outcome.run["needed_at_least"] > outcome.device["capacity"] * 0.002


@pytest.mark.slow
def test_a_length_beyond_the_models_is_flagged(cli):
    outcome = cli.fit({"model_type": "gpt2", "n_layer": 1}, "--length", 1000, "--mode", "generate")
    assert "made for 1024 tokens" in outcome.caveats("model")[0]["message"]


def test_remote_code_runs_only_when_trusted(cli):
    cli.write(
        "mine.py",
        """
        import torch, transformers
        torch.cuda.get_device_capability()

        class MyConfig(transformers.PretrainedConfig):
            model_type = "mine"

        class MyModel(transformers.PreTrainedModel):
            config_class = MyConfig

            def __init__(self, config):
                super().__init__(config)
                self.table = torch.nn.Embedding(config.vocab_size, 128)

            def forward(self, input_ids, attention_mask):
                return (self.table(input_ids),)
        """,
    )
    classes = {"AutoConfig": "mine.MyConfig", "AutoModel": "mine.MyModel"}
    config = {"model_type": "mine", "vocab_size": 1024, "auto_map": classes}
    cli.fit(config).assert_error(2, "--trust-remote-code")
    assert cli.fit(config, "--trust-remote-code").device["load_allocated"] == 1024 * 128 * 4
