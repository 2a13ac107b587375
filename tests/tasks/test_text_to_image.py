"""Diffusion, against diffusers' own schedulers and pipelines."""

import base64
import io
import re
import shutil
import weakref
from contextlib import contextmanager

import diffusers
import media_files
import numpy as np
import peft
import pipelines
import processes
import pytest
import tiny
import torch
from PIL import Image
from pipelines import SIDE
from safetensors.torch import load_file
from task_cases import read_jsonl

import nibbletune as nt
from nibbletune.data.buckets import frame_for
from nibbletune.data.columns import Columns
from nibbletune.hf import loading
from nibbletune.hf.diffusion.parts import Parts
from nibbletune.models.sources import resolve
from nibbletune.objectives.table import own_objective
from nibbletune.tasks.drawing import Studio
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.table import own_task

WEIGHTS = "adapter_model.safetensors"
PLACE = {"device": "cpu", "dtype": "float32"}
CAPTIONS = {"red": "a red thing", "green": "green", "blue": "the sky"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Two are square, and one is wide."""
    folder = tmp_path_factory.mktemp("photos")
    for (colour, caption), height in zip(CAPTIONS.items(), (SIDE, SIDE, SIDE // 2), strict=True):
        media_files.picture(colour, (SIDE, height)).save(folder / f"{colour}.png")
        (folder / f"{colour}.txt").write_text(caption + "\n")
    return folder


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    return pipelines.save("SD 1.5", tmp_path_factory.mktemp("sd"))


def denoiser_of(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


def stock_loss(pipeline, model, picture, caption, seed_noise, noise, even):
    """As diffusers' training examples have it, for one image."""
    vae, name = pipeline.vae, type(pipeline).__name__
    with torch.no_grad():
        found = vae.encode(pipeline.image_processor.preprocess(picture)).latent_dist
        latents = found.mean + found.std * seed_noise - (vae.config.shift_factor or 0)
        latents *= vae.config.scaling_factor
        more = {"prompt_2": None} if "Flux" in name else {}
        more |= {"prompt_2": None, "prompt_3": None} if "3" in name else {}
        more |= {} if "Flux" in name else {"do_classifier_free_guidance": False}
        text = pipeline.encode_prompt(caption, device="cpu", num_images_per_prompt=1, **more)
    if hasattr(pipeline, "unet"):
        scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config)
        times = (even * 1000).long()
        sizes = torch.tensor([[*picture.size[::-1], 0, 0, *picture.size[::-1]]])
        added = {"text_embeds": text[2], "time_ids": sizes} if "XL" in name else None
        noisy = scheduler.add_noise(latents, noise, times)
        predicted = model(noisy, times, text[0], added_cond_kwargs=added).sample
        is_velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(latents, noise, times) if is_velocity else noise
        return torch.nn.functional.mse_loss(predicted, target)
    place = even if "Flux" in name else torch.distributions.Normal(0, 1).icdf(even).sigmoid()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    times = scheduler.timesteps[(place * 1000).long()]
    noisy = scheduler.scale_noise(latents, times, noise)
    if "Flux" in name:
        height, width = latents.shape[2:]
        packed = model(
            hidden_states=pipeline._pack_latents(noisy, *noisy.shape),
            timestep=times / 1000,
            guidance=torch.ones(1),
            pooled_projections=text[1],
            encoder_hidden_states=text[0],
            txt_ids=text[2],
            img_ids=pipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", None),
        ).sample
        predicted = pipeline._unpack_latents(packed, *picture.size[::-1], pipeline.vae_scale_factor)
    else:
        inputs = {"encoder_hidden_states": text[0], "pooled_projections": text[2]}
        predicted = model(hidden_states=noisy, timestep=times, **inputs).sample
    return torch.nn.functional.mse_loss(predicted, noise - latents)


def drawn(pipeline, prompt="a red thing"):
    options = {"num_inference_steps": 3, "height": SIDE, "width": SIDE}
    picture = pipeline(prompt, generator=torch.Generator().manual_seed(5), **options).images[0]
    return np.asarray(picture).astype(int)


def generated(model, folder, **options):
    out = folder / "drawn.png"
    nt.generate(model, "a red thing", out=out, overwrite=True, steps=3, seed=5, **PLACE | options)
    return np.asarray(Image.open(out)).astype(int)


@pytest.mark.parametrize(
    "family",
    [
        "SDXL",
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("SD 1.5", "SD 2", "SD3", "Flux")),
    ],
)
def test_the_loss_the_gradients_and_the_pictures_are_diffusers_own(
    family, photos, trained, tmp_path, monkeypatch
):
    base = pipelines.save(family, tmp_path / "base")
    run = trained(base, photos, image_size=SIDE, max_steps=3, lr=0.02)
    source, model = resolve(run), tiny.load(run)
    task = own_task(source).as_stored(source)
    examples = list(Reader.of(source, Columns(), None, task, None).read([photos]).examples)
    task.before_loading(examples, model.device, model.dtype)
    draws = {}

    def fixed(studio, example, seed):
        stored = studio._stored(example.extras["media"])
        within, noise = torch.randn(2, *stored["mean"].shape)
        draws[example.extras["prompt"]] = within, noise, torch.tensor([0.1505 + 0.3 * len(draws)])
        return stored["mean"] + stored["spread"] * within, *draws[example.extras["prompt"]][1:]

    model.set_adapter("default")
    with monkeypatch.context() as patch, task.runner(model) as runner:
        patch.setattr(Studio, "drawn_for", fixed)
        loss = own_objective(task).accumulate_gradients(runner, examples)

    pipeline = pipelines.load(base)
    floats = nt.dequantize_model(tiny.load(run).unload()).state_dict()
    assert (
        sum(not torch.equal(t, floats[n]) for n, t in denoiser_of(pipeline).state_dict().items())
        > 9
    )
    denoiser_of(pipeline).load_state_dict(floats)
    stock = peft.PeftModel.from_pretrained(denoiser_of(pipeline), run, is_trainable=True)
    expected = sum(
        stock_loss(pipeline, stock, Image.open(photos / f"{colour}.png"), caption, *draws[caption])
        for colour, caption in CAPTIONS.items()
    ) / len(CAPTIONS)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    theirs = {
        n.replace(".default", ""): p.grad for n, p in stock.base_model.model.named_parameters()
    }
    ours = {name: p.grad for name, p in model._active.parameters().items() if p.grad is not None}
    found, wanted = (torch.cat([each[name].flatten() for name in ours]) for each in (ours, theirs))
    assert tiny.error(found, wanted) < 1e-3 and len(ours) > 20

    picture = generated(run, tmp_path)
    nt.merge(run, tmp_path / "merged")
    assert abs(drawn(pipelines.load(tmp_path / "merged")) - picture).max() <= 1
    pipeline = pipelines.load(base)
    denoiser_of(pipeline).load_state_dict(floats)
    assert abs(drawn(pipeline) - picture).max() > 5
    pipeline.load_lora_weights(run, weight_name="pytorch_lora_weights.safetensors")
    assert abs(drawn(pipeline) - picture).max() <= 1


@pytest.mark.exhaustive
def test_the_whole_job(sd, photos, result, tmp_path):
    whole, killed, shared, log = (tmp_path / name for name in ("whole", "killed", "shared", "log"))
    train = ["train", "--model", sd, "--data", photos, "--eval-data", photos, "--lr", 0.01]
    train += ["--max-steps", 8, "--save-every", 2, "--device", "cpu", "--dtype", "float32"]
    assert processes.run([*train, "--out", whole, "--samples", 1], log) == 0, log.read_text()
    for said in ("The task is text-to-image", "2 at 32 x 32", "1 at 32 x 16", "Memory: about"):
        assert said in log.read_text()
    addresses = re.findall(
        r'src="data:image/jpeg;base64,(.*?)"', (whole / "report.html").read_text()
    )
    assert (
        len({Image.open(io.BytesIO(base64.b64decode(each))).tobytes() for each in addresses}) == 3
    )

    scored = result("eval", whole, "--data", photos, "--device", "cpu", "--dtype", "float32")
    logged = read_jsonl(whole / "metrics.jsonl")[-1]["eval_loss"]
    assert scored["loss"] == pytest.approx(logged, rel=1e-4) and scored["perplexity"] is None
    assert scored["loss"] < scored["base"]["loss"]

    train += ["--samples", 0]
    trouble = {"events": ("os.mkdir",), "name": "checkpoints/", "at": 6}
    assert processes.run([*train, "--out", killed], log, **trouble) == -9
    assert processes.run([*train, "--out", killed, "--resume"], log) == 0, log.read_text()
    assert (killed / WEIGHTS).read_bytes() == (whole / WEIGHTS).read_bytes()
    assert processes.run_team([*map(str, train), "--out", str(shared)], log) == [0, 0]
    assert read_jsonl(shared / "metrics.jsonl")[-1]["eval_loss"] == pytest.approx(logged, rel=1e-3)

    (asked := tmp_path / "asked.txt").write_text("the sky\na red thing\n")
    nt.predict(whole, asked, tmp_path / "out.jsonl", steps=3, seed=5, **PLACE)
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert [row["prediction"] for row in rows] == [f"out-images/0000{n}.png" for n in (1, 2)]
    assert (
        np.asarray(Image.open(tmp_path / rows[1]["prediction"])) == generated(whole, tmp_path)
    ).all()


@pytest.mark.exhaustive
def test_a_loftq_run_exports_what_it_learnt_for_the_float_pipeline(sd, photos, trained, tmp_path):
    first = trained(sd, photos, init="loftq", rank=8, max_steps=2, out=tmp_path / "first")
    run = trained(first, photos, max_steps=2)
    start = load_file(
        trained(sd, photos, init="loftq", rank=8, max_steps=0, out=tmp_path / "0") / WEIGHTS
    )
    pipeline, end = pipelines.load(sd), load_file(run / WEIGHTS)
    pipeline.load_lora_weights(run, weight_name="pytorch_lora_weights.safetensors")
    name = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    down, up = (f"base_model.model.{name}.lora_{factor}.weight" for factor in "AB")
    learnt = 2 * (end[up] @ end[down] - start[up] @ start[down])
    assert (
        tiny.error(pipeline.unet.get_submodule(name).get_delta_weight("default_0"), learnt) < 1e-4
    )
    assert nt.evaluate(run, photos, **PLACE).base["loss"] > 0


def test_the_encoders_have_left_memory_before_the_denoiser_comes(sd, photos, trained, monkeypatch):
    loaded, alive, only, load = [], [], Parts._only.__wrapped__, loading.load_denoiser

    def noting(*arguments):
        for pipeline in only(*arguments):
            parts = pipeline.components.values()
            loaded.extend(weakref.ref(each) for each in parts if isinstance(each, torch.nn.Module))
            del parts
            yield pipeline

    monkeypatch.setattr(Parts, "_only", contextmanager(noting))
    monkeypatch.setattr(
        loading, "load_denoiser", lambda *a: alive.extend(each() for each in loaded) or load(*a)
    )
    trained(sd, photos, max_steps=7)
    assert alive == [None, None] and len(loaded) == 2


def test_a_folder_without_captions_needs_a_prompt(sd, photos, call, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "data", ignore=shutil.ignore_patterns("[rb]*.txt"))
    status, _, said = call("preview", "--model", sd, "--data", folder)
    assert status == 1 and "file blue.png: the image has no caption" in said
    shown = nt.preview(sd, folder, prompt="a toy")
    assert [each.text for each in shown] == ["a toy", "green", "a toy"]
    assert shown[0].supervised == "data/blue.png, at 32 x 16 pixels"


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((4000, 3000), (512, 384)),
        ((3000, 4000), (384, 512)),
        ((200, 200), (512, 512)),
        ((1920, 1080), (512, 256)),
        ((5000, 10), (512, 64)),
        ((1000, 990), (512, 512)),
    ],
)
def test_buckets(size, expected):
    frame = frame_for(size, 512, 64)
    assert (frame.width, frame.height) == expected and frame[:2] == size[::-1]
    assert min(frame.top, frame.left) == 0


@pytest.mark.exhaustive
def test_a_pipeline_with_only_half_precision_files_in_shards(photos, trained, tmp_path):
    base = tmp_path / "base"
    pipelines.PIPELINES["SDXL"]().to(torch.float16).save_pretrained(
        base, variant="fp16", max_shard_size="100KB"
    )
    run = trained(base, photos)
    nt.merge(run, tmp_path / "merged", dtype="float32")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "merged", dtype=torch.float32)
    assert abs(drawn(pipeline) - generated(run, tmp_path)).max() <= 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        "--method dora",
        "--method oft --oft-block-size 8",
        "--dtype bfloat16",
        "--dtype float16",
        "--quant int8",
        "--targets conv1,to_q --init loftq --rank 4",
    ],
)
def test_every_way_of_training(sd, photos, result, tmp_path, options):
    flags = ["--max-steps", 3, "--lr", 0.01, "--samples", 1, *options.split()]
    result("train", "--model", sd, "--data", photos, "--out", tmp_path / "run", *flags)
    nt.merge(tmp_path / "run", tmp_path / "merged", dtype="float32")
    before, after = (nt.evaluate(tmp_path / name, photos, **PLACE) for name in ("run", "merged"))
    assert after.loss == pytest.approx(before.loss, rel=1e-5) and before.loss != before.base["loss"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate MODEL --prompt x", "Name the picture with --out"),
        ("generate MODEL --prompt x --out TAKEN", "exists"),
        ("generate MODEL --prompt x --out OUT.png --temperature 1", "it takes --seed, --steps"),
        ("generate MODEL --prompt x --out OUT.png --image-size 30", "multiple of 8, such as 32"),
        ("chat MODEL", "Use `nibbletune generate --out`"),
        ("quantize MODEL --out OUT", "is a diffusers pipeline"),
        ("train --model MODEL --data DATA --out OUT --task classify", "--task text-to-image"),
        ("train --model MODEL --data DATA --out OUT --init calibrated", "Use --init loftq"),
        ("train --model MODEL --data DATA --out OUT --language en", "--language is not for"),
    ],
)
def test_refusals(sd, photos, call, tmp_path, command, message):
    names = {"MODEL": sd, "DATA": photos, "TAKEN": photos / "red.png"}
    words = [
        names.get(word, word.replace("OUT", str(tmp_path / "out"))) for word in command.split()
    ]
    status, _, said = call(*words)
    assert status == 1 and message in " ".join(said.split()) and not [*tmp_path.iterdir()]
