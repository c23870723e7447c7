"""Diffusion pipelines. Those in `examples/` have their published sizes, and the others are tiny."""

import dataclasses
import json
import sys

import pytest
from conftest import ROOT
from plans import worded
from vramscope._protocol.job import Job, Media, Scale
from vramscope._worker import Refusal, source

pytestmark = pytest.mark.slow

GIB = 2**30
EXAMPLES = ROOT / "examples"
SDXL, SD3, FLUX, WAN = (EXAMPLES / name for name in ("sdxl", "sd3-medium", "flux.1-dev", "wan2.1-1.3b"))

CLIP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
T5 = {"vocab_size": 100, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 2, "num_layers": 1}
VAE = {
    "block_out_channels": [32, 32],
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
}
UNET = {
    "sample_size": 32,
    "block_out_channels": [64, 128],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "cross_attention_dim": 32,
}
#: For each component: its library, its class, and its config if it has a file.
TINY_SD = {
    "_class_name": "StableDiffusionPipeline",
    "scheduler": ("diffusers", "EulerDiscreteScheduler", {"steps_offset": 1}),
    "text_encoder": ("transformers", "CLIPTextModel", {**CLIP, "max_position_embeddings": 77}),
    "tokenizer": ("transformers", "CLIPTokenizer", None),
    "unet": ("diffusers", "UNet2DConditionModel", UNET),
    "vae": ("diffusers", "AutoencoderKL", VAE),
    "safety_checker": [None, None],
    "feature_extractor": [None, None],
    "requires_safety_checker": False,
}
WAN_TRANSFORMER = {"num_layers": 1, "num_attention_heads": 2, "ffn_dim": 16384, "text_dim": 64}
TINY_WAN = {
    "_class_name": "WanPipeline",
    "scheduler": ("diffusers", "UniPCMultistepScheduler", {"use_flow_sigmas": True}),
    "text_encoder": ("transformers", "UMT5EncoderModel", T5),
    "tokenizer": ("transformers", "T5TokenizerFast", None),
    "transformer": ("diffusers", "WanTransformer3DModel", WAN_TRANSFORMER),
    "vae": ("diffusers", "AutoencoderKLWan", {"base_dim": 4, "num_res_blocks": 1}),
}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}

#: Loads the tiny pipeline's real weights as a user would, with a tokenizer that fills all 77 positions.
LOAD = """
    import torch, types
    from diffusers import StableDiffusionPipeline

    class Tokenizer:
        model_max_length = 77
        def tokenize(self, text):
            return []
        def __call__(self, texts, **options):
            return types.SimpleNamespace(input_ids=torch.ones(len(texts), 77, dtype=torch.long))

    pipe = StableDiffusionPipeline.from_pretrained("saved", tokenizer=None, torch_dtype=torch.float16)
    vars(pipe)["tokenizer"] = Tokenizer()
"""


@pytest.fixture(autouse=True)
def diffusers():
    # This imports bitsandbytes in full, which the worker would leave until it is used.
    pytest.importorskip("diffusers.models.modeling_utils")
    return sys.modules["diffusers"]


def write(folder, entries, **changes):
    index = {}
    folder.mkdir(parents=True, exist_ok=True)
    for name, entry in {**entries, **changes}.items():
        index[name] = entry[:2] if isinstance(entry, tuple) else entry
        if isinstance(entry, tuple) and entry[2] is not None:
            (folder / name).mkdir(exist_ok=True)
            file = "scheduler_config.json" if name == "scheduler" else "config.json"
            (folder / name / file).write_text(json.dumps(entry[2]))
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def unet(**changes):
    return ("diffusers", "UNet2DConditionModel", {**UNET, **changes})


def built(folder, **flags):
    """The pipeline in the tests' own process. `flags` are the fields of a job, and of its media."""
    from vramscope._worker.diffusion import Pipeline

    media = Media(**{field.name: flags.pop(field.name, None) for field in dataclasses.fields(Media)})
    no_flags = dict.fromkeys(field.name for field in dataclasses.fields(Job))
    return Pipeline.build(source.find(str(folder), None), Job(**no_flags | flags | {"media": media}))


def assumed(resolved):
    return {each.name: each.value for each in resolved.assumed}


def peaks(report):
    return [run["devices"][0]["peak_allocated"] for run in report["runs"]]


@pytest.fixture
def saved(cli, diffusers):
    """The tiny pipeline with weights."""
    import transformers

    folder = write(cli.folder / "saved", TINY_SD)
    diffusers.EulerDiscreteScheduler().save_pretrained(folder / "scheduler")
    diffusers.UNet2DConditionModel(**UNET).save_pretrained(folder / "unet")
    diffusers.AutoencoderKL(**VAE).save_pretrained(folder / "vae")
    transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP)).save_pretrained(folder / "text_encoder")
    return folder


def test_sdxl_has_its_weights_and_agrees_with_a_script(cli):
    fit = cli.fit(SDXL, "--batch", 4, gpu="a100-40gb")
    workload = ROOT / "validation/workloads/sdxl.py"
    run = cli("run", "--gpu", "a100-40gb", "--json", cli.report, "--", sys.executable, workload)

    assert fit.report["workload"]["dtype"] == "float16"
    assert fit.report["model"]["parameters"] * 2 / GIB == pytest.approx(6.5, abs=0.05)
    # The allocator rounds each block up.
    assert fit.device["load_allocated"] / GIB == pytest.approx(6.5, abs=0.1)
    for figure in ("peak_allocated", "peak_reserved"):
        assert fit.device[figure] == pytest.approx(run.device[figure], rel=0.001)
    assert fit.caveats("unknown_value") == run.caveats("unknown_value") == []


def test_flux_agrees_with_a_script(cli):
    workload = ROOT / "validation/workloads/flux1.py"
    run = cli("run", "--gpu", "h100", "--json", cli.report, "--", sys.executable, workload)
    fit = cli.fit(FLUX, gpu="h100")

    for figure in ("peak_allocated", "peak_reserved"):
        assert fit.device[figure] == pytest.approx(run.device[figure], rel=0.0001)


def test_flux_is_offloaded_or_quantized_to_fit_and_neither_fills_the_ram(cli):
    # The highest of this process's children would include those of other tests.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=sys.stderr); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)"
    )
    outcome = cli.fit(FLUX, gpu="l4", launcher=(sys.executable, "-c", launcher))
    suggested = {" ".join(each["flags"]): each["peak_allocated"] for each in outcome.run["suggestions"]}

    assert outcome.run["verdict"] == "oom"
    assert suggested["--offload sequential"] < 3 * GIB
    # 16.5B parameters are in the linear layers of the transformer and T5. The rest, and decoding, take 4 GiB.
    assert 16.5e9 < suggested["--quantize int8"] < 16.5e9 + 4.5 * GIB
    assert outcome.printed < 2 * GIB


def test_sd3_grows_no_larger_than_its_table_of_positions(cli):
    outcome = cli.fit(SD3, "--max", "size", "--image-size", 2048, gpu="h200")

    assert outcome.report["model"]["parameters"] == pytest.approx(7.7e9, rel=0.01)
    assert outcome.report["maxima"][0]["largest"] == 192 * 16


def test_a_video_takes_more_with_more_frames(cli):
    outcome = cli.fit(WAN, "--frames", "1,17", "--image-size", "832x480")

    still, moving = peaks(outcome.report)
    assert 13.7 * GIB < still < moving - GIB


def test_the_search_for_frames_keeps_to_those_that_the_vae_takes(cli):
    folder = write(cli.folder / "wan", TINY_WAN)
    outcome = cli.fit(folder, "--max", "frames", "--image-size", 512, "--capacity", "1GiB", gpu="l4")

    (found,) = outcome.report["maxima"]
    verdicts = {run["frames"]: run["verdict"] for run in outcome.report["runs"]}
    assert found["largest"] % 4 == 1
    assert verdicts[found["largest"]] in ("fits", "tight")
    assert verdicts[found["largest"] + 4] == "oom"


def test_a_second_denoiser_that_only_the_last_steps_use_is_run(cli):
    larger = ("diffusers", "WanTransformer3DModel", {**WAN_TRANSFORMER, "ffn_dim": 8 * 16384})
    folder = write(cli.folder / "wan", TINY_WAN, transformer_2=larger, boundary_ratio=0.1)
    outcome = cli.fit(folder, "--image-size", 512, "--frames", 1, "--inference-steps", 20)

    # It has 1024 tokens, and holds its hidden layer before and after the activation.
    assert outcome.device["peak_allocated"] - outcome.device["load_allocated"] > 2 * 1024 * 8 * 16384 * 2


def test_offloading_and_slicing_agree_with_a_script(cli, saved):
    run = cli.run(
        LOAD
        + """
    pipe.enable_model_cpu_offload()
    pipe.vae.enable_slicing()
    pipe(["a", "b", "c"], height=256, width=256, num_inference_steps=10)
    """
    )
    fit = cli.fit(saved, "--batch", 3, "--image-size", 256, "--offload", "model", "--vae-slicing", gpu="h100")

    assert fit.device["peak_allocated"] == pytest.approx(run.device["peak_allocated"], rel=0.002)


def test_training_agrees_with_a_script(cli, saved):
    run = cli.run(
        LOAD
        + """
    import peft

    for model in (pipe.text_encoder, pipe.unet, pipe.vae):
        model.requires_grad_(False).to("cuda")
    pipe.unet.add_adapter(peft.LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    adapters = [each for each in pipe.unet.parameters() if each.requires_grad]
    for each in adapters:
        each.data = each.data.float()
    optimizer, scaler = torch.optim.AdamW(adapters), torch.amp.GradScaler()
    for _ in range(3):
        latents = pipe.vae.encode(torch.zeros(4, 3, 256, 256).half().cuda()).latent_dist.sample()
        text = pipe.text_encoder(torch.ones(4, 77, dtype=torch.long).cuda())[0]
        noise, times = torch.randn_like(latents), torch.randint(1000, (4,)).cuda()
        with torch.autocast("cuda"):
            prediction = pipe.unet(latents + noise, times, text).sample
        scaler.scale(torch.nn.functional.mse_loss(prediction.float(), noise.float())).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    """
    )
    fit = cli.fit(saved, "--mode", "train", "--lora", 8, "--batch", 4, "--image-size", 256, gpu="h100")

    assert fit.device["peak_allocated"] == pytest.approx(run.device["peak_allocated"], rel=0.01)
    assert fit.device["at_peak"]["optimizer"] == run.device["at_peak"]["optimizer"] > 0


def test_a_quantized_checkpoint_takes_what_quantizing_gives_and_trains_on_several_cards(cli):
    wide = {**WAN_TRANSFORMER, "ffn_dim": 65536}
    plain = ("diffusers", "WanTransformer3DModel", wide)
    packed = ("diffusers", "WanTransformer3DModel", {**wide, "quantization_config": NF4})
    flags = ("--image-size", 64, "--frames", 5, "--mode", "train", "--lora", 4, "--checkpointing")
    asked = cli.fit(write(cli.folder / "plain", TINY_WAN, transformer=plain), *flags, "--quantize", "nf4")
    stored = cli.fit(write(cli.folder / "packed", TINY_WAN, transformer=packed), *flags, "--count", 2)

    assert (asked.status, stored.status) == (0, 0)
    assert stored.report["model"]["quantization"] == "bitsandbytes nf4"
    assert stored.device["load_allocated"] == pytest.approx(asked.device["load_allocated"], rel=0.02)
    assert stored.device["load_allocated"] < stored.report["model"]["parameters"]


def test_a_pipeline_that_starts_from_an_image_and_checks_its_result_gets_a_clean_verdict(cli):
    checker = {"vision_config": {**CLIP, "patch_size": 32}, "projection_dim": 32}
    folder = write(
        cli.folder / "inpaint",
        TINY_SD,
        _class_name="StableDiffusionInpaintPipeline",
        unet=unet(in_channels=9),
        safety_checker=("stable_diffusion", "StableDiffusionSafetyChecker", checker),
        feature_extractor=("transformers", "CLIPFeatureExtractor", None),
    )
    outcome = cli.fit(folder, "--batch", 2)

    assert outcome.run["verdict"] == "fits"
    assert outcome.caveats("unknown_value") == []


@pytest.mark.parametrize("flags", [(), ("--random-weights", "--mode", "train", "--lora", 4)])
def test_bench_times_a_pipeline(cli, saved, flags):
    quick = ("--iterations", 2, "--warmup", 0, "--device", "cpu", "--dtype", "float32", "--batch", 2)
    steps = () if flags else ("--inference-steps", 3)
    outcome = cli("bench", saved, "--json", cli.report, "--image-size", 16, *quick, *steps, *flags)

    assert outcome.status == 0, outcome.stderr
    assert outcome.run["timing"]["eager"]["sequences_per_s"] > 0


def test_bench_needs_weights_and_fit_takes_no_length(cli):
    folder = write(cli.folder / "configs", TINY_SD)

    cli("bench", folder, "--json", cli.report).assert_error(2, "cannot load the weights", "--random-weights")
    cli.fit(folder, "--length", 512).assert_error(2, "--length does not apply", "--image-size")


@pytest.mark.parametrize(
    ("folder", "media", "scales", "defaults"),
    [
        (SD3, Media(1024), [Scale("size", 16, 16, 3072)], {"prompt": "256 tokens", "guidance": "7.0"}),
        (FLUX, Media(1024), [Scale("size", 16, 16)], {"--dtype": "bfloat16", "--inference-steps": "28"}),
        (
            WAN,
            Media(832, 480, frames=81),
            [Scale("size", 16, 16), Scale("frames", 1, 4)],
            {"--image-size": "832x480", "--frames": "81", "vae": "float32"},
        ),
    ],
)
def test_the_defaults_are_the_pipelines_own_and_are_stated(folder, media, scales, defaults):
    resolved = built(folder).describe()

    assert (resolved.media, resolved.scales) == (media, scales)
    assert defaults.items() <= assumed(resolved).items()


def test_a_size_that_the_pipeline_rounds_has_a_caveat(tmp_path):
    resolved = built(write(tmp_path, TINY_WAN), frames=20).describe()

    assert worded(resolved.facts) == ["The pipeline changes `num_frames` from 20 to 21."]


def test_pixart_works_at_the_size_that_is_given_and_not_at_its_nearest_bin(tmp_path):
    config = {
        "norm_type": "ada_norm_single",
        "sample_size": 64,
        "patch_size": 2,
        "in_channels": 4,
        "out_channels": 8,
        "caption_channels": 64,
    }
    entries = {
        **{name: TINY_WAN[name] for name in ("scheduler", "text_encoder", "tokenizer")},
        "_class_name": "PixArtAlphaPipeline",
        "transformer": ("diffusers", "Transformer2DModel", config),
        "vae": TINY_SD["vae"],
    }
    pipeline = built(write(tmp_path, entries), image_size=2048)

    assert "PixArtTransformer2DModel" in [type(model).__name__ for model in pipeline.modules()]
    assert pipeline.inputs(1, None, "cpu")["use_resolution_binning"] is False
    assert worded(pipeline.describe().facts) == []


def test_a_missing_scheduler_config_is_stated_and_offloaded_weights_bound_nothing(tmp_path):
    resolved = built(
        write(tmp_path, TINY_WAN, scheduler=("diffusers", "DDIMScheduler", None)), offload="model"
    ).describe()

    assert assumed(resolved)["scheduler"] == "its defaults"
    assert resolved.weights.plain == 0 < resolved.parameters


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({"_class_name": "NoSuchPipeline"}, {}, "has no class NoSuchPipeline"),
        ({"vae": ("os", "system", None)}, {}, "neither diffusers nor transformers"),
        ({"vae": ("diffusers", "AutoencoderKL", None)}, {}, "has no vae/config.json"),
        ({"vae": "AutoencoderKL"}, {}, "needs a vae"),
        ({"unet": [None, None]}, {}, "no unet or transformer"),
        ({"unet": unet(layers_per_block=10**6)}, {}, "the limit is 10000"),
        ({"unet": unet(quantization_config={"quant_method": "quanto"})}, {}, "quantized with quanto"),
        ({"unet": unet(quantization_config=NF4)}, {"quantize": "nf4"}, "quantized already"),
        ({}, {"image_size": 100}, "divisible by 8"),
        ({}, {"image_size": 2**16}, "Lower --image-size"),
        ({}, {"mode": "train"}, "Add --lora"),
        ({}, {"mode": "forward"}, "Give generate or train"),
        ({}, {"mode": "train", "lora": 4, "vae_tiling": True}, "--vae-tiling is for generating"),
        ({}, {"cards": 2, "strategy": "split"}, "--offload model"),
        ({}, {"task": "causal"}, "--task causal does not apply"),
        ({}, {"quantize": "fp8"}, "--quantize fp8 does not apply"),
        ({}, {"new_tokens": 5}, "--new-tokens does not apply"),
    ],
)
def test_what_cannot_be_run_is_refused(tmp_path, changes, flags, words):
    with pytest.raises(Refusal, match=words):
        built(write(tmp_path, TINY_SD, **changes), **flags)
