"""Prints the kernels of some of timm's benchmarks, one line of JSON for each. It runs on the virtual GPU.

Usage: trace_timm.py MODELS.csv
"""

import csv
import itertools
import json
import sys
from typing import Any

import timm
import torch
from tracing import launched

#: One or two of each kind of network. None is among the validation cases.
CONVOLUTIONAL = (
    *("resnet34", "resnet101", "wide_resnet50_2", "resnext50_32x4d", "densenet121", "vgg13_bn", "vgg11"),
    *("repvgg_b0", "darknet53", "dla60", "inception_v3", "xception41", "seresnet50", "regnety_032"),
    *("mobilenetv2_100", "mnasnet_100", "efficientnet_b1", "efficientnetv2_s", "hardcorenas_a", "rexnet_150"),
)
#: The training figures are from torch 1.12, which had other kernels for these.
OTHERS = ("convnext_tiny", "deit_small_patch16_224", "mixer_b16_224", "poolformer_s24", "twins_svt_small")
CARDS = {"3090": "rtx-3090", "4090": "rtx-4090", "5090": "rtx-5090"}


def kernels(model: Any, is_training: bool, layout: torch.memory_format, batch: int, size: int) -> list[Any]:
    model.train(is_training).to(memory_format=layout).zero_grad()
    images = torch.empty(batch, 3, size, size, device="cuda", memory_format=layout)
    launched.clear()
    with torch.set_grad_enabled(is_training), torch.autocast("cuda", torch.float16):
        output = model(images)
    if is_training:
        output.sum().backward()
    return list(launched)


def setting(row: dict[str, str]) -> tuple[bool, bool, int, int]:
    return (
        row["file"].startswith("train"),
        "nhwc" in row["file"],
        int(row["batch_size"]),
        int(row["img_size"]),
    )


with open(sys.argv[1]) as table:
    rows = [row for row in csv.DictReader(table) if not row["file"].endswith("dynamo")]
for name in CONVOLUTIONAL + OTHERS:
    with torch.device("meta"):
        model = timm.create_model(name)
    model.to_empty(device="cuda")
    own = [row for row in rows if row["model"] == name and (name not in OTHERS or "infer" in row["file"])]
    smallest = min(int(row["img_size"]) for row in own if int(row["img_size"]) >= 224)
    own = sorted((row for row in own if int(row["img_size"]) == smallest), key=setting)
    for (is_training, is_last, batch, size), alike in itertools.groupby(own, setting):
        layout = torch.channels_last if is_last else torch.contiguous_format
        works = kernels(model, is_training, layout, batch, size)
        for row in alike:
            card, seconds = CARDS[row["file"][-4:]], float(row["step_ms"]) / 1000
            title = f"{name} {row['file']}"
            print(
                json.dumps({"group": "timm", "name": title, "card": card, "seconds": seconds, "works": works})
            )
