"""Whole steps of common models, with random weights. It prints the memory and time of one as a line of JSON.

Usage: models.py NAME
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from common import CONFIGS, outside_allocator, peaks, read_config, seconds, transformers_config
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[], object]
BFLOAT16, FLOAT16, FLOAT32 = torch.bfloat16, torch.float16, torch.float32
#: A card slows down to its power limit within this time. The steps are then timed for as long again.
SETTLING_SECONDS = 1.5


def training(model: Any, loss: Callable[[], Tensor], amp: Any = None, optimizer: Any = None) -> Step:
    update = (optimizer or torch.optim.AdamW)(
        [p for p in model.train().parameters() if p.requires_grad], lr=1e-5
    )

    def step() -> None:
        with torch.autocast("cuda", amp) if amp else nullcontext():
            value = loss()
        value.backward()
        update.step()
        update.zero_grad()

    return step


def transformer(config: str, dtype: Any = BFLOAT16, task: str = "CausalLM", **changes: Any) -> Any:
    import transformers

    is_file = (CONFIGS / f"{config}.json").exists()
    settings = transformers_config(config) if is_file else transformers.AutoConfig.for_model(config)
    settings.update(changes)
    with torch.device("cuda"):
        return getattr(transformers, f"AutoModelFor{task}").from_config(settings, dtype=dtype).eval()


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(3, 30_000, (batch, length), device="cuda")


def language(
    config: str,
    batch: int,
    length: int,
    *,
    amp: Any = None,
    optimizer: Any = None,
    prepare: Callable[[Any], Any] = lambda model: model,
    **settings: Any,
) -> Step:
    model, ids = prepare(transformer(config, use_cache=False, **settings)), tokens(batch, length)
    return training(model, lambda: model(input_ids=ids, labels=ids).loss, amp, optimizer)


def with_tf32(model: Any) -> Any:
    torch.set_float32_matmul_precision("high")
    return model


def with_lora(model: Any) -> Any:
    import peft

    model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def with_qlora(model: Any) -> Any:
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            packed = Linear4bit(*layer.weight.shape[::-1], False, BFLOAT16, quant_type="nf4", device="meta")
            packed.weight = Params4bit(layer.weight.data, quant_type="nf4", module=packed).to("cuda")
            model.model.set_submodule(name, packed)
    model.is_loaded_in_4bit = True
    return with_lora(model)


def adamw_in_8_bits(parameters: list[Tensor], lr: float) -> Any:
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(parameters, lr)


def forward(config: str, batch: int, length: int, **settings: Any) -> Step:
    model, ids = transformer(config, **settings), tokens(batch, length)
    return torch.no_grad()(lambda: model(ids))


def generation(config: str, batch: int, length: int, **settings: Any) -> Step:
    model, ids = transformer(config, **settings), tokens(batch, length)
    limits = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **limits)


def vision(
    name: str,
    *shape: int,
    amp: Any = None,
    layout: Any = torch.contiguous_format,
    trains: bool = True,
    tunes: bool = False,
    prepare: Callable[[Any], Any] = lambda model: model,
    **settings: Any,
) -> Step:
    import torchvision

    torch.backends.cudnn.benchmark = tunes
    with torch.device("cuda"):
        model = torchvision.models.get_model(name, **settings)
    model = prepare(model.to(memory_format=layout).eval())
    images = torch.randn(shape, device="cuda").contiguous(memory_format=layout)

    def loss() -> Tensor:
        logits = model(images)
        logits = logits["out"] if isinstance(logits, dict) else logits
        return functional.cross_entropy(logits, torch.ones_like(logits[:, 0], dtype=torch.long))

    if trains:
        return training(model, loss, amp, partial(torch.optim.SGD, momentum=0.9))
    return torch.no_grad()(torch.autocast("cuda", amp, enabled=bool(amp))(lambda: model(images)))


def diffusion(part: str, dtype: Any, batch: int, trains: bool = False) -> Step:
    import diffusers

    torch.set_default_dtype(dtype)
    with torch.device("cuda"):
        kind = diffusers.AutoencoderKL if part == "vae" else diffusers.UNet2DConditionModel
        model = kind(**read_config("sdxl-base")[part]).eval()
        latents, text = torch.randn(batch, 4, 128, 128), torch.randn(batch, 77, 2048)
        added = {"text_embeds": torch.randn(batch, 1280), "time_ids": torch.ones(batch, 6)}
    torch.set_default_dtype(FLOAT32)
    call = partial(model, latents, 500, text, added_cond_kwargs=added)
    if trains:
        return training(model, lambda: call().sample.square().mean(), optimizer=FUSED)
    return torch.no_grad()(partial(model.decode, latents) if part == "vae" else call)


def speech(batch: int) -> Step:
    sizes = {"d_model": 768, "encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072}
    depth = {
        f"{half}_{what}": 12 for half in ("encoder", "decoder") for what in ("layers", "attention_heads")
    }
    model = transformer("whisper", FLOAT32, "SpeechSeq2Seq", use_cache=False, **sizes, **depth)
    sound, ids = torch.randn(batch, 80, 3000, device="cuda"), tokens(batch, 128)
    return training(model, lambda: model(sound, labels=ids).loss, FLOAT16)


def recurrent(batch: int, length: int) -> Step:
    with torch.device("cuda"):
        model = nn.ModuleList([nn.Embedding(32_000, 1024), nn.LSTM(1024, 1024, 3), nn.Linear(1024, 32_000)])
    (embed, body, head), ids = model, tokens(length, batch)
    return training(
        model, lambda: functional.cross_entropy(head(body(embed(ids))[0]).flatten(0, 1), ids.flatten())
    )


def perceptron(batch: int, width: int) -> Step:
    with torch.device("cuda"):
        model = nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(width, width), nn.ReLU())))
        inputs = torch.randn(batch, width)
    return training(model, lambda: model(inputs).square().mean())


FUSED = partial(torch.optim.AdamW, fused=True)
SMALL, LARGE = "Llama-3.2-1B", "Llama-3.1-8B"
EXPERTS = {"config": "Qwen3-30B-A3B", "num_hidden_layers": 4}
IMAGE, LAST = (3, 224, 224), {"layout": torch.channels_last}

MODELS: dict[str, Callable[[], Step]] = {
    "llama-1b-train": partial(language, SMALL, 4, 2048, optimizer=FUSED),
    "llama-1b-train-amp": partial(language, SMALL, 8, 512, dtype=FLOAT32, amp=BFLOAT16),
    "llama-1b-train-short": partial(language, SMALL, 1, 128, optimizer=FUSED),
    "llama-1b-train-long": partial(language, SMALL, 1, 16_384),
    "llama-1b-train-eager": partial(language, SMALL, 4, 1024, _attn_implementation="eager"),
    "llama-1b-train-compiled": partial(language, SMALL, 4, 2048, optimizer=FUSED, prepare=torch.compile),
    "llama-8b-train-8-layers": partial(language, LARGE, 2, 4096, optimizer=FUSED, num_hidden_layers=8),
    "llama-8b-lora": partial(language, LARGE, 2, 2048, prepare=with_lora),
    "llama-8b-qlora": partial(language, LARGE, 2, 1024, prepare=with_qlora),
    "llama-8b-prefill": partial(forward, LARGE, 8, 1024),
    "llama-8b-generate-1": partial(generation, LARGE, 1, 128),
    "llama-8b-generate-64": partial(generation, LARGE, 64, 512),
    "experts-train": partial(language, batch=2, length=2048, optimizer=FUSED, **EXPERTS),
    "experts-generate": partial(generation, batch=8, length=256, **EXPERTS),
    "gpt2-train-amp": partial(language, "gpt2", 16, 1024, dtype=FLOAT32, amp=BFLOAT16),
    "gpt2-train-tf32": partial(language, "gpt2", 8, 1024, dtype=FLOAT32, prepare=with_tf32),
    "gpt2-train-compiled": partial(
        language, "gpt2", 16, 1024, dtype=FLOAT32, amp=BFLOAT16, prepare=torch.compile
    ),
    "bert-train-amp": partial(language, "bert_large", 32, 512, task="MaskedLM", dtype=FLOAT32, amp=FLOAT16),
    "bert-train-float32": partial(language, "bert", 32, 256, task="MaskedLM", dtype=FLOAT32),
    "bert-forward": partial(forward, "bert", 256, 128, task="SequenceClassification", dtype=FLOAT16),
    "bert-forward-1": partial(forward, "bert", 1, 128, task="SequenceClassification", dtype=FLOAT16),
    "t5-train": partial(language, "t5", 32, 512, task="Seq2SeqLM", decoder_start_token_id=0),
    "whisper-train": partial(speech, 16),
    "resnet-train": partial(vision, "resnet50", 128, *IMAGE),
    "resnet-train-amp": partial(vision, "resnet50", 256, *IMAGE, amp=FLOAT16),
    "resnet-train-last": partial(vision, "resnet50", 256, *IMAGE, amp=BFLOAT16, **LAST),
    "resnet-train-tuned": partial(vision, "resnet50", 256, *IMAGE, amp=FLOAT16, tunes=True),
    "resnet-train-small": partial(vision, "resnet18", 128, 3, 32, 32),
    "resnet-forward": partial(vision, "resnet50", 256, *IMAGE, amp=FLOAT16, trains=False, **LAST),
    "vgg-train": partial(vision, "vgg16", 64, *IMAGE),
    "convnext-train": partial(vision, "convnext_tiny", 128, *IMAGE, amp=BFLOAT16, **LAST),
    "efficientnet-train": partial(vision, "efficientnet_b0", 128, *IMAGE, amp=FLOAT16),
    "vit-train": partial(vision, "vit_b_16", 128, *IMAGE, amp=BFLOAT16),
    "swin-train": partial(vision, "swin_t", 128, *IMAGE, amp=BFLOAT16),
    "deeplab-train": partial(vision, "deeplabv3_resnet50", 8, 3, 512, 512, weights_backbone=None),
    "video-train": partial(vision, "r3d_18", 32, 3, 16, 112, 112, amp=BFLOAT16),
    "sdxl-denoise": partial(diffusion, "unet", FLOAT16, 4),
    "sdxl-train": partial(diffusion, "unet", BFLOAT16, 2, trains=True),
    "sdxl-decode": partial(diffusion, "vae", BFLOAT16, 2),
    "sdxl-decode-float32": partial(diffusion, "vae", FLOAT32, 1),
    "lstm-train": partial(recurrent, 64, 256),
    "gpt2-train-short": partial(language, "gpt2", 1, 128, dtype=FLOAT32, amp=BFLOAT16),
    "gpt2-generate": partial(generation, "gpt2", 1, 64, dtype=FLOAT16),
    "bert-train-short": partial(language, "bert", 1, 64, task="MaskedLM", dtype=FLOAT32),
    "llama-1b-lora-short": partial(language, SMALL, 1, 128, prepare=with_lora),
    "llama-1b-generate-eager": partial(generation, SMALL, 1, 64, _attn_implementation="eager"),
    "resnet-forward-1": partial(vision, "resnet50", 1, *IMAGE, trains=False),
    "mobilenet-train-small": partial(vision, "mobilenet_v3_large", 4, *IMAGE, amp=FLOAT16),
    "swin-forward-1": partial(vision, "swin_t", 1, *IMAGE, trains=False),
    "perceptron-train-small": partial(perceptron, 64, 256),
    # No rule or constant was chosen with the readings of these in view.
    "mistral-train": partial(language, "mistral", 4, 2048, num_hidden_layers=6),
    "gemma-train": partial(language, "gemma2", 2, 2048, optimizer=FUSED, num_hidden_layers=12),
    "qwen-prefill": partial(forward, "qwen2", 2, 4096, num_hidden_layers=16),
    "qwen-generate": partial(generation, "qwen2", 16, 1024, num_hidden_layers=16),
    "phi-lora": partial(language, "phi3", 4, 1024, prepare=with_lora),
    "phi-qlora": partial(language, "phi3", 8, 512, prepare=with_qlora, num_hidden_layers=16),
    "mixtral-train": partial(language, "mixtral", 4, 2048, optimizer=FUSED, num_hidden_layers=2),
    "neox-train-amp": partial(
        language, "gpt_neox", 2, 2048, dtype=FLOAT32, amp=BFLOAT16, num_hidden_layers=3
    ),
    "opt-train-amp": partial(language, "opt", 16, 512, dtype=FLOAT32, amp=FLOAT16),
    "opt-generate": partial(generation, "opt", 4, 128, dtype=FLOAT16),
    "mistral-train-compiled": partial(
        language, "mistral", 2, 4096, prepare=torch.compile, num_hidden_layers=4
    ),
    "roberta-train-amp": partial(language, "roberta", 64, 256, task="MaskedLM", dtype=FLOAT32, amp=BFLOAT16),
    "roberta-train-short": partial(language, "roberta", 4, 64, task="MaskedLM"),
    "deberta-train": partial(language, "deberta-v2", 16, 512, task="MaskedLM", num_hidden_layers=12),
    "distilbert-forward": partial(forward, "distilbert", 128, 512, task="MaskedLM", dtype=FLOAT32),
    "bart-train": partial(language, "bart", 16, 512, task="Seq2SeqLM", dtype=FLOAT32, prepare=with_tf32),
    "densenet-train": partial(vision, "densenet121", 128, *IMAGE, amp=FLOAT16),
    "regnet-train": partial(vision, "regnet_y_8gf", 128, *IMAGE, amp=BFLOAT16, **LAST),
    "resnext-train": partial(vision, "resnext101_32x8d", 64, *IMAGE),
    "mobilenet-forward": partial(vision, "mobilenet_v2", 512, *IMAGE, amp=FLOAT16, trains=False, **LAST),
    "wide-resnet-forward": partial(vision, "wide_resnet50_2", 128, *IMAGE, trains=False),
    "resnet-34-train-small": partial(vision, "resnet34", 8, *IMAGE, amp=BFLOAT16),
    "vit-large-forward": partial(vision, "vit_l_16", 128, *IMAGE, amp=FLOAT16, trains=False),
    "maxvit-train": partial(vision, "maxvit_t", 64, *IMAGE, amp=BFLOAT16),
    "fcn-train": partial(vision, "fcn_resnet50", 16, 3, 520, 520, amp=FLOAT16, weights_backbone=None),
    "video-factored-train": partial(vision, "r2plus1d_18", 16, 3, 16, 112, 112),
    "sdxl-denoise-8": partial(diffusion, "unet", BFLOAT16, 8),
    "perceptron-train": partial(perceptron, 8192, 4096),
    "llama-1b-train-flex": partial(language, SMALL, 2, 4096, _attn_implementation="flex_attention"),
    "llama-1b-train-8-bit": partial(language, SMALL, 8, 1024, optimizer=adamw_in_8_bits),
    "llama-1b-train-adafactor": partial(language, SMALL, 8, 1024, optimizer=torch.optim.Adafactor),
    "opt-train-graphs": partial(
        language, "opt", 2, 256, prepare=partial(torch.compile, mode="reduce-overhead")
    ),
}


def read(step: Step) -> dict[str, float]:
    """The memory of three steps, and then the mean time of many under a steady load."""
    for _ in range(3):
        step()
    memory, steps = {**peaks(), "outside": outside_allocator()}, 0
    start = time.perf_counter()
    while time.perf_counter() < start + SETTLING_SECONDS:
        step()
        torch.cuda.synchronize()
        steps += 1
    return {**memory, "seconds": seconds(step, steps), "steps": steps}


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps({sys.argv[1]: read(MODELS[sys.argv[1]]())}))
