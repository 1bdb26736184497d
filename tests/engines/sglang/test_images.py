"""Images on a real server, against the native engine, which computes as the trainer does."""

import asyncio
import io
import json
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

import milepost
from milepost import InputError
from milepost.config import RolloutConfig
from milepost.engines.continuation import joined, rest_of
from milepost.engines.native import NativeEngine
from milepost.engines.sglang.images import FAMILIES, _picture_of, eyes_of
from milepost.engines.sglang.terms import Terms
from milepost.engines.sglang.trial import fault_in_images
from milepost.errors import RunError
from milepost.images import Image
from milepost.kernels import select_kernels
from milepost.models import Pretrained
from milepost.models.files import ModelFiles
from milepost.models.pretrained import read_vision
from milepost.models.vision.samples import drawn_image
from tests.engines.contract import LONG, assert_near, in_loop, let_others_advance, start, until_caught
from tests.support.models import CPU, request
from tests.support.runs import Finished, write_config, write_lines
from tests.support.sglang_servers import (
    CONTEXT,
    ENVIRONMENT,
    KEY_VARIABLES,
    KEYS,
    LAUNCHED,
    ROUTER,
    Server,
    attach,
    attached_to,
)
from tests.support.sighted import save_released, save_sighted

pytestmark = pytest.mark.environment("sglang")
ARGS = {"max_pixels": 96**2, "image_mean": [0.2, 0.5, 0.9]}
SETTINGS = [f"model.image_args.{key}={value}" for key, value in ARGS.items()]
MARKS = "<|vision_end|>", "<|vision_start|>"
FIRST, *OTHERS = sorted(FAMILIES, key=lambda family: family != "qwen3_vl")


@pytest.fixture(scope="module", params=[FIRST, *(pytest.param(f, marks=pytest.mark.long) for f in OTHERS)])
def served(request, tmp_path_factory):
    folder = save_released(tmp_path_factory.mktemp("served") / "model", request.param)
    model = Pretrained(str(folder), False, ARGS)
    # Chunks end inside images.
    options = [*eyes_of(model.architecture).options, "--chunked-prefill-size", "32"]
    real = Server(folder, 30110 + FAMILIES.index(request.param), *options)
    try:
        yield SimpleNamespace(real=real.wait(), model=model, vision=model.architecture.vision)
    finally:
        real.kill()


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name, value in (ENVIRONMENT | KEY_VARIABLES).items():
        monkeypatch.setenv(name, value)


@asynccontextmanager
async def opened(served, model=None, expects_images=True, **rollout):
    rollout = RolloutConfig(max_context_tokens=CONTEXT, **rollout)
    model = model or served.model
    terms = Terms(model, torch.float32, rollout, "broadcast", KEYS, pytest.fail, False, expects_images)
    async with attach(served.real.reset().url, terms) as server:
        await server.room()
        await server.take_folder(0, served.real.model)
        yield server


def native(model):
    built = model.build(
        replace(model.architecture, context_tokens=CONTEXT), select_kernels(CPU), torch.float32, CPU
    )
    return NativeEngine(built, RolloutConfig(max_running_requests=4), model.decode)


def asking(served, images, after=(), **sampling):
    pieces = ["What is in the picture? " + MARKS[1], *[" and ".join(MARKS)] * (len(images) - 1), MARKS[0]]
    tokens, placed = served.vision.encode(pieces, images) if images else (np.int32([5]), ())
    return replace(request([*tokens, *after], **sampling), images=placed)


async def assert_as_trained(model, asked, reply):
    whole = np.append(asked.prompt, reply.tokens)
    assert_near(reply.sampled.logprobs, await native(model).score(whole, len(asked.prompt), asked.images))


def saved(picture, kind, **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return Image.from_bytes(buffer.getvalue())


def awkward_images():
    """One that lies on its side, and one that is partly transparent. Both must be scaled down."""
    picture, exif = drawn_image(0, 250, 90).pil(), PIL.Image.Exif()
    exif[0x0112] = 6
    turned = saved(picture, "jpeg", exif=exif)
    picture.putalpha(drawn_image(1, 250, 90).pil().convert("L"))
    return [turned, saved(picture, "png")]


def test_a_picture_is_sent_with_the_very_pixels_that_the_trainer_takes(tmp_path):
    """Pillow 12 and 13 scale the turned image differently to this family's patches."""
    model = Pretrained(str(save_sighted(tmp_path, "qwen2_vl")), False, ARGS).architecture
    vision = model.vision
    unscaled = read_vision(ModelFiles(str(tmp_path)), model.blueprint, eyes_of(model).settings)
    for image in [*awkward_images(), drawn_image(0, 20, 30)]:
        sent = Image.from_base64(_picture_of(image, vision).result())
        ours, theirs = vision.process(["", ""], [image]), unscaled.process(["", ""], [sent])
        assert torch.equal(ours.pixels["pixel_values"], theirs.pixels["pixel_values"])


@in_loop
async def test_the_server_runs_our_ids_and_pixels_through_two_turns(served):
    # Text that spells a marker, bytes that are no text, and an id that the tokenizer lacks.
    spelt = [served.model.tokenizer.encode(letter)[-1] for letter in "<image><|image_pad|>"]
    first = asking(served, awkward_images(), [*spelt, 200, 201, 500])
    async with opened(served) as server:
        reply = await server.client.generate(first)
        more, history = asking(served, [drawn_image(2, 64, 64)]), [*first.prompt, *reply.tokens]
        images = (*first.images, more.images[0]._replace(start=more.images[0].start + len(history)))
        second = replace(request([*history, *more.prompt]), images=images)
        later = await server.client.generate(second)
    await assert_as_trained(served.model, first, reply)
    await assert_as_trained(served.model, second, later)


@pytest.mark.parametrize("kv_on_update", ["recompute", "keep"])
@in_loop
async def test_prompts_that_differ_only_in_their_image_share_no_cache(served, kv_on_update):
    picture = drawn_image(3, 64, 64).pil()
    images = [saved(picture, "png"), drawn_image(4, 64, 64)]
    picture.putpixel((9, 9), (0, 0, 0))
    one, *others = (asking(served, [image], range(40, 60)) for image in [*images, saved(picture, "png")])
    async with opened(served, kv_on_update=kv_on_update) as server:
        replies = [await server.client.generate(asked) for asked in (one, *others, one)]
    _, *apart, again = (reply.usage.cached_tokens for reply in replies)
    assert max(apart) <= one.images[0].start < one.images[0].end < again
    for asked, reply in zip((one, *others, one), replies, strict=True):
        await assert_as_trained(served.model, asked, reply)
    with pytest.raises(AssertionError):
        await assert_as_trained(served.model, one, replies[1])


@pytest.mark.parametrize("images", [0, 1])
@in_loop
async def test_stray_placeholders_are_read_and_scored_as_by_the_trainer(served, images):
    opener, strays = eyes_of(served.model.architecture).opener, list(served.vision.placeholders)
    asked = asking(served, [drawn_image(5, 64, 96)] * images, [*strays, opener, *strays, 7])
    async with opened(served) as server:
        await assert_as_trained(served.model, asked, await server.client.generate(asked))
        for first in (asked.images[0].end if images else 1, len(asked.prompt) - 2):
            scores = await server.client.score(asked.prompt, first, asked.images)
            assert_near(scores, await native(served.model).score(asked.prompt, first, asked.images))


def changed(served, folder, change):
    folder.mkdir()
    served.model.write_description(served.model.stop_tokens, torch.float32, folder)
    change(weights := load_file(served.real.model / "model.safetensors"))
    save_file(weights, folder / "model.safetensors")
    return Pretrained(str(folder), False, ARGS)


@in_loop
async def test_a_reply_goes_on_after_a_placeholder_that_it_drew(served, tmp_path):
    def favour_placeholders(weights):
        head, (image, video) = weights["lm_head.weight"], served.vision.placeholders
        head[image] *= 100
        head[video] = -head[image]

    model = changed(served, tmp_path / "model", favour_placeholders)
    asked = asking(served, [drawn_image(6, 64, 64)], max_new_tokens=12)
    async with opened(served) as server:
        await server.take_folder(1, tmp_path / "model")
        reply = await server.client.generate(asked)
    assert (len(reply.tokens), reply.finish) == (12, "length")
    assert np.isin(reply.tokens[:-1], served.vision.placeholders).sum() > 1
    await assert_as_trained(model, asked, reply)


@in_loop
async def test_a_reply_keeps_its_images_through_an_abort_and_an_update(served):
    async def cut():
        call = start(server.client, asked)
        await let_others_advance(server.client)
        await server.client.abort(asked.id)
        return reply if 0 < len((reply := await call).tokens) < LONG else None

    async def updated():
        call = start(server.client, asked)
        await let_others_advance(server.client)
        await server.take_folder(server.client.version + 1, served.real.model)
        return reply if len(set((reply := await call).sampled.versions)) > 1 else None

    asked = asking(served, awkward_images(), max_new_tokens=LONG)
    async with opened(served) as server:
        call = start(server.client, asked)
        await asyncio.sleep(0)
        await server.client.abort(asked.id)  # Before the server has seen the images.
        assert (await call).finish == "abort"
        fragment = await until_caught(cut)
        whole = joined(fragment, await server.client.generate(rest_of(asked, fragment)))
        for reply in (whole, await until_caught(updated)):
            assert len(reply.tokens) == LONG
            await assert_as_trained(served.model, asked, reply)


@in_loop
async def test_what_the_server_would_misread_is_refused(served, monkeypatch):
    asked = asking(served, [drawn_image(7, 200, 200)])
    other = Pretrained(served.model.name, False, ARGS | {"image_mean": [0.5] * 3})
    with pytest.raises(InputError, match=r"Start it with --enable-token-space-processor .*0\.5,0\.5,0\.5"):
        async with opened(served, other):
            pass
    async with opened(served, other, expects_images=False) as server:
        await server.client.generate(asking(served, []))
        with pytest.raises(InputError, match="would not read images as the trainer does"):
            await server.client.generate(asked)

    async with opened(served) as server:
        bare = served.vision.encode(["a", "b"], [asked.images[0].image])
        with pytest.raises(InputError, match="chat template"):
            await server.client.generate(replace(request(bare.tokens), images=bare.images))
        ending = asking(served, [drawn_image(7, 64, 64)], [eyes_of(served.model.architecture).opener])
        if "qwen3_vl" in served.model.architecture.blueprint.config.model_type:
            await assert_as_trained(served.model, ending, await server.client.generate(ending))
        else:
            with pytest.raises(InputError, match=r"rollout\.stop_token_ids"):
                await server.client.generate(ending)
        flat = _picture_of(drawn_image(7, 200, 50), served.vision)
        monkeypatch.setattr("milepost.engines.sglang.images._picture_of", lambda *_: flat)
        with pytest.raises(RunError, match="made other tokens"):
            await server.client.generate(asked)


@in_loop
async def test_the_trial_finds_a_server_that_confuses_images(served):
    async def generate(asked):
        seen.append(asked.images)
        return await server.client.generate(replace(asked, images=seen[0]))

    seen, eyes = [], eyes_of(served.model.architecture)
    async with opened(served) as server:
        fault = await fault_in_images(SimpleNamespace(generate=generate), eyes, CONTEXT)
    assert "takes one image for another" in fault


def config_with_images(folder, model):
    config, rows = write_config(folder, model, []), []
    for number, image in enumerate([*awkward_images(), drawn_image(8, 64, 64), drawn_image(9, 64, 64)]):
        (path := folder / f"{number}.{image.format}").write_bytes(image.data)
        rows.append({"prompt": "What is it?", "image": str(path)})
    write_lines(folder / "prompts.jsonl", rows)
    return config


def train(folder, model, *settings):
    run = Finished(milepost.train(config_with_images(folder, model), [*SETTINGS, "train.lr=1e-3", *settings]))
    gap = max(run.column("logprob_gap/max"))
    print(f"The largest gap: {gap}, over {sum(run.column('reply/tokens'))} tokens")
    assert run.column("logprob_gap/tokens") == run.column("reply/tokens")
    assert gap < 1e-4
    assert min(run.column("grad_norm")) > 0
    return run


def test_a_run_takes_deltas_beside_the_tower(served, tmp_path):
    real = served.real.reset()
    before, run = real.checksum(), train(tmp_path, real.model, *attached_to(real), "run.steps=3")
    held = real.checksum()
    real.load(run.path / "final")
    assert real.checksum() == held != before


@pytest.mark.long
def test_a_launched_server_is_shown_images_through_smg(tmp_path):
    model = save_released(tmp_path / "model", FIRST)
    train(tmp_path, model, *LAUNCHED, f"sglang.router_command={json.dumps(ROUTER)}", "run.steps=3")


@pytest.mark.parametrize(
    ("family", "remedy"), [("llava", 'rollout.backend = "native"'), ("qwen3_vl", '"mrope_interleaved": true')]
)
def test_a_model_that_sglang_would_misread_is_refused_before_any_server_starts(tmp_path, family, remedy):
    config = config_with_images(tmp_path, save_sighted(tmp_path / "model", family))
    with pytest.raises(InputError, match=remedy):
        milepost.train(config, ["rollout.backend=sglang", 'sglang.command=["false"]'])
