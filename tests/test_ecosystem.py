"""The libraries that people train with, unmodified. These need `requirements/ecosystem.txt`."""

import pytest

pytestmark = pytest.mark.slow

MIB = 1 << 20

LLAMA = """
import json, torch, transformers
config = transformers.LlamaConfig(
    hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, num_attention_heads=8, vocab_size=2000
)
rows = [{"input_ids": [5] * 1024, "labels": [5] * 1024}] * 32
common = dict(output_dir="out", max_steps=2, per_device_train_batch_size=4, bf16=True, report_to=[])
"""


def finished(cli, source, *flags):
    outcome = cli.run(source, *flags, gpu="a100-40gb")
    assert outcome.run["verdict"] == "fits", outcome.stderr[-3000:]
    return outcome


def test_the_trainer_accumulates_evaluates_and_saves_memory_by_checkpointing(cli):
    source = """
arguments = transformers.TrainingArguments(
    **common, gradient_checkpointing=CHECKPOINTING, gradient_accumulation_steps=2, dataloader_num_workers=2,
    eval_strategy="steps", eval_steps=1, logging_steps=1,
)
model = transformers.LlamaForCausalLM(config)
transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train()
"""
    plain, lean = (finished(cli, LLAMA + source.replace("CHECKPOINTING", on)) for on in ("False", "True"))
    assert (plain.run["steps"], "extremes" in plain.run) == (2, False)
    assert plain.device["at_peak"]["optimizer"] == pytest.approx(2 * plain.device["load_allocated"], rel=0.01)
    assert lean.device["peak_allocated"] < plain.device["peak_allocated"] - 500 * MIB


def test_sft_with_lora_keeps_state_only_for_the_adapters(cli, hub):
    name = hub("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    source = f"""
import datasets, peft, trl
texts = datasets.Dataset.from_dict({{"text": ["many words " * 100] * 16}})
lora = peft.LoraConfig(r=8)
trl.SFTTrainer("{name}", trl.SFTConfig(**common), train_dataset=texts, peft_config=lora).train()
"""
    split = finished(cli, LLAMA + source).device["at_peak"]
    assert 0 < split["optimizer"] < split["parameters"] / 20


def test_qlora_holds_four_bit_weights_and_pages_its_optimizer(cli):
    source = """
import bitsandbytes, peft
transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained("model")
nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = transformers.AutoModelForCausalLM.from_pretrained("model", quantization_config=nf4, device_map=0)
loaded = torch.cuda.memory_allocated()
model = peft.get_peft_model(model, peft.LoraConfig(r=128, task_type="CAUSAL_LM"))
optimizer = bitsandbytes.optim.PagedAdamW8bit([each for each in model.parameters() if each.requires_grad])
tokens = torch.ones(2, 256, dtype=torch.int64).cuda()
for _ in range(2):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
print(json.dumps([loaded, all(state["state1"].is_paged for state in optimizer.state.values())]))
"""
    loaded, paged = finished(cli, LLAMA + source).printed
    assert (32 * MIB < loaded < 50 * MIB, paged) == (True, True)


def test_device_map_spreads_a_model_over_two_cards(cli):
    source = """
transformers.LlamaForCausalLM(config).save_pretrained("model")
model = transformers.AutoModelForCausalLM.from_pretrained("model", device_map="auto")
print(model.generate(torch.ones(1, 8, dtype=torch.int64).cuda(), max_new_tokens=4).shape[1])
"""
    outcome = finished(cli, LLAMA + source, "--count", 2)
    assert [device["at_peak"]["parameters"] > 60 * MIB for device in outcome.run["devices"]] == [True, True]
    assert outcome.printed == 12


def test_torchvision_trains_with_a_gradient_scaler(cli):
    source = """
import torch, torchvision
model, scaler = torchvision.models.resnet18().cuda(), torch.amp.GradScaler()
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
for _ in range(2):
    with torch.autocast("cuda"):
        loss = model(torch.rand(64, 3, 224, 224, device="cuda")).logsumexp(1).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
    split = finished(cli, source).device["at_peak"]
    assert split["optimizer"] == pytest.approx(split["parameters"], rel=0.05)


def test_a_diffusion_pipeline_follows_its_schedule(cli):
    source = """
import diffusers, json
unet, seen = diffusers.UNet2DModel(sample_size=32), []
unet.register_forward_pre_hook(lambda _, args: seen.append(int(args[1])))
diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to("cuda")(num_inference_steps=4, output_type="np")
print(json.dumps(seen))
"""
    outcome = finished(cli, source)
    assert (outcome.printed, outcome.caveats("unknown_value")) == ([750, 500, 250, 0], [])


def test_whisper_decodes_to_its_full_length(cli, hub):
    name = hub("openai/whisper-tiny", weights=True)
    source = f"""
import torch, transformers
model = transformers.WhisperForConditionalGeneration.from_pretrained("{name}").cuda()
print(model.generate(torch.zeros(2, 80, 3000).cuda(), max_new_tokens=20, language="en").shape[1])
"""
    assert finished(cli, source).printed >= 20


def test_grpo_fits_with_no_doubt_in_its_headline(cli, hub, shared):
    name = hub("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    source = (shared / "faults/programs/grpo.py").read_text()
    outcome = finished(cli, f"import sys; sys.argv[1:] = [{name!r}, 4]\n{source}", "--steps", 2)
    assert [each["kind"] for each in outcome.run["caveats"] if each.get("decisive")] == ["incomplete"]
    assert all(each["file"] != "train.py" for each in outcome.caveats("unknown_value"))
    assert not outcome.run.get("extremes")
