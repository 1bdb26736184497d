import asyncio

import diffusers
import numpy as np
import pytest
import torch
import transformers

from milepost.diffusion.coders import Coders
from milepost.diffusion.engine.engine import FlowEngine, Order
from milepost.diffusion.process import noised, step_mean, step_variance, strides_of
from tests.support.models import CPU
from tests.support.pipelines import FAMILIES, blueprint_of, draw_with, load_pipeline

SEEDS, PROMPT = [3, 2**64 - 1, 5], "two red dogs"
ROUNDING = 0.52
"""Of a byte, and a little for the order of sums."""


def engine_of(folder, family="sd3", *overrides, device=CPU):
    blueprint = blueprint_of(folder, family, overrides=overrides)
    return FlowEngine(blueprint.build(device), Coders(blueprint, device), blueprint.settings)


def draw(engine, seeds=SEEDS, is_held_out=False):
    return asyncio.run(engine.draw(Order(prompt=PROMPT, seeds=seeds, is_held_out=is_held_out)))


@pytest.mark.parametrize("guidance", [1.0, 3.0])
@pytest.mark.parametrize("family", FAMILIES)
def test_without_noise_it_draws_what_the_pipeline_does(pipelines, family, guidance, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    negative = "blurred" * (guidance > 1)
    settings = [f"diffusion.guidance={guidance}", f"diffusion.negative_prompt='{negative}'"]
    engine = engine_of(pipelines(family), family, *settings, "diffusion.eval_steps=5", device=device)
    (ours,) = draw(engine, is_held_out=True)
    theirs = draw_with(load_pipeline(pipelines(family)), family, PROMPT, SEEDS, 5, guidance, negative, device)
    assert ours.pixels.shape == theirs.shape
    assert abs(ours.pixels - theirs).max() < ROUNDING
    other = draw_with(load_pipeline(pipelines(family)), family, "4", SEEDS, 5, guidance, negative, device)
    assert abs(ours.pixels - other).max() > 4 * ROUNDING


def test_a_long_prompt_is_cut_without_a_warning(pipelines, caplog, monkeypatch):
    coders, verbosity = Coders(blueprint_of(pipelines("sd3"), "sd3"), CPU), diffusers.logging.get_verbosity()
    for library in (diffusers.logging, transformers.logging):
        monkeypatch.setattr(library.get_logger(), "propagate", True)
    caplog.clear()
    coders.encode_prompts([PROMPT * 50])
    assert not caplog.records
    assert diffusers.logging.get_verbosity() == verbosity


def test_prompt_tokens_decides_where_a_prompt_is_cut(pipelines):
    def tells_apart(tokens):
        blueprint = blueprint_of(pipelines("sd3"), "sd3", overrides=[f"diffusion.max_prompt_tokens={tokens}"])
        condition = Coders(blueprint, CPU).encode_prompts([f"{PROMPT * 3} a", f"{PROMPT * 3} 4"])
        return not torch.allclose(*condition["encoder_hidden_states"], atol=1e-5)

    assert tells_apart(64)
    assert not tells_apart(24)


def test_wan_2_2_draws_what_its_pipeline_does(pipelines):
    (ours,) = draw(engine_of(pipelines("wan 2.2"), "wan"), is_held_out=True)
    theirs = draw_with(load_pipeline(pipelines("wan 2.2")), "wan", PROMPT, SEEDS, 3, 4.5)
    assert abs(ours.pixels - theirs).max() < ROUNDING < abs(theirs[0] - theirs[1]).mean() / 4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_noisy_process_becomes_the_pipelines_as_its_noise_vanishes(pipelines, family):
    (ours,) = draw(engine_of(pipelines(family), family, "diffusion.noise_level=1e-7"))
    pipeline = load_pipeline(pipelines(family))
    if family == "wan":  # Noisy steps are of the first order.
        first_order = {"solver_order": 1, "disable_corrector": [0, 1, 2]}
        pipeline.scheduler = diffusers.UniPCMultistepScheduler.from_config(
            pipeline.scheduler.config, **first_order
        )
    assert len(ours.trajectory.steps) == 2
    assert abs(ours.pixels - draw_with(pipeline, family, PROMPT, SEEDS, 3, 4.5)).max() < ROUNDING


@pytest.mark.parametrize("family", FAMILIES)
def test_in_bf16_every_weight_has_the_dtype_that_diffusers_gives_it(pipelines, family):
    blueprint = blueprint_of(pipelines(family), family, torch.bfloat16)
    theirs = load_pipeline(pipelines(family), dtype=torch.bfloat16).transformer.state_dict()
    ours, frozen = blueprint.hollow.named_weights(), Coders(blueprint, CPU)._pipeline
    assert {name: own.dtype for name, own in ours.items()} == {
        name: own.dtype for name, own in theirs.items()
    }
    assert frozen.text_encoder.dtype == torch.bfloat16
    assert frozen.vae.dtype == (torch.float32 if family == "wan" else torch.bfloat16)


def test_log_probabilities_are_those_of_the_papers_gaussian(pipelines):
    level, scale, pipeline = 0.6, 2.0, load_pipeline(pipelines("sd3"))
    settings = [f"diffusion.noise_level={level}", f"diffusion.guidance={scale}", "diffusion.steps=5"]
    (drawn,) = draw(engine_of(pipelines("sd3"), "sd3", *settings, "diffusion.window=[0, 3]"))
    pipeline.scheduler.set_timesteps(5)
    sigmas = pipeline.scheduler.sigmas.double()
    with torch.no_grad():
        encoded = pipeline.encode_prompt(PROMPT, None, None, num_images_per_prompt=3, max_sequence_length=24)
    assert len(drawn.trajectory.steps) == 3
    for number, move in enumerate(drawn.trajectory.steps):
        t, dt, x = sigmas[number], sigmas[number + 1] - sigmas[number], torch.tensor(move.latents)[:, :, 0]
        with torch.no_grad():
            plain, away = (
                pipeline.transformer(
                    x, encoded[n], encoded[n + 2], (1000 * t).float().expand(3)
                ).sample.double()
                for n in (0, 1)
            )
        velocity, spread = (
            away + scale * (plain - away),
            level * (t / (1 - (t if number else sigmas[1]))).sqrt(),
        )
        mean = x + (velocity + spread**2 / (2 * t) * (x + (1 - t) * velocity)) * dt
        gaussian, outcome = (
            torch.distributions.Normal(mean, spread * (-dt).sqrt()),
            torch.tensor(move.outcome)[:, :, 0],
        )
        assert move.logprobs == pytest.approx(gaussian.log_prob(outcome).flatten(1).mean(1).numpy(), abs=1e-5)
        assert ((outcome - mean) / gaussian.scale).std() == pytest.approx(1, abs=0.06)


def test_noisy_steps_keep_the_distribution_that_plain_ones_reach():
    """For Gaussian data the true velocity is known."""
    centre, spread, sigmas = 2.0, 0.5, np.linspace(1, 0, 401).tolist()
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(20000, generator=generator)
    for stride in strides_of(sigmas, sigmas[:-1], 0.7, range(399)):
        t = stride.sigma
        slope = (t - (1 - t) * spread**2) / ((1 - t) ** 2 * spread**2 + t**2)
        mean = step_mean(stride, x, slope * (x - (1 - t) * centre) - centre)
        x = mean + step_variance(stride) ** 0.5 * torch.randn(len(x), generator=generator)
    assert (x.mean(), x.std()) == pytest.approx((centre, spread), abs=0.02)


def test_only_the_windows_steps_have_noise(pipelines):
    late, early = (
        draw(engine_of(pipelines("sd3"), "sd3", "diffusion.window=[1, 2]", f"diffusion.noise_level={level}"))[
            0
        ]
        for level in (0.7, 0.2)
    )
    ((one,), (other,)) = late.trajectory.steps, early.trajectory.steps
    assert np.array_equal(one.latents, other.latents)
    assert abs(one.outcome - other.outcome).mean() > 0.1


def test_a_sample_depends_on_its_seed_and_not_on_its_pass(pipelines, monkeypatch):
    (together,) = draw(engine_of(pipelines("sd3")))
    engine, prompts, encode = (
        engine_of(pipelines("sd3"), "sd3", "diffusion.samples_per_pass=2"),
        [],
        Coders.encode_prompts,
    )
    monkeypatch.setattr(
        Coders, "encode_prompts", lambda own, texts: prompts.extend(texts) or encode(own, texts)
    )
    draw(engine, SEEDS[:1])
    apart = draw(engine, SEEDS[::-1])
    assert [len(drawn.pixels) for drawn in apart] == [2, 1]
    assert abs(np.concatenate([d.pixels for d in apart])[::-1] - together.pixels.astype(int)).max() <= 1
    assert prompts == [PROMPT, "", PROMPT]


def test_for_nft_it_records_its_own_prediction_for_the_noised_result(pipelines):
    engine, pipeline = (
        engine_of(pipelines("sd3"), "sd3", "algorithm.name=nft"),
        load_pipeline(pipelines("sd3")),
    )
    (drawn,) = draw(engine)
    assert abs(drawn.pixels - draw_with(pipeline, "sd3", PROMPT, SEEDS, 3, 1.0)).max() < ROUNDING
    _, probe = drawn.trajectory.steps
    x = noised(torch.tensor(probe.clean), torch.tensor(probe.noise), probe.stride.sigma)[:, :, 0]
    with torch.no_grad():
        states, _, pooled, _ = pipeline.encode_prompt(PROMPT, None, None, None, 3, max_sequence_length=24)
        theirs = pipeline.transformer(x, states, pooled, pipeline.scheduler.timesteps[1].expand(3)).sample
    assert probe.velocity[:, :, 0] == pytest.approx(theirs.numpy(), abs=1e-5)


def test_weights_change_between_two_steps_and_a_failed_update_stops_sampling(pipelines):
    engine = engine_of(pipelines("sd3"), "sd3", "diffusion.steps=4", "diffusion.window=[0, 4]")
    (before,) = draw(engine)
    halved = [(name, weight / 2) for name, weight in engine.model.published_weights().items()]

    async def update_meanwhile():
        has_passed, loop = asyncio.Event(), asyncio.get_running_loop()
        engine.model.register_forward_hook(lambda *_: loop.call_soon_threadsafe(has_passed.set) and None)
        drawing = asyncio.create_task(engine.draw(Order(prompt=PROMPT, seeds=SEEDS)))
        await has_passed.wait()
        with pytest.raises(ValueError, match="missing"):
            await engine.update_weights(1, halved[:5])
        assert not (await asyncio.wait([drawing], timeout=0.2))[0]
        await engine.update_weights(1, halved)
        return await drawing

    (after,) = asyncio.run(update_meanwhile())
    assert after.versions == [step.version for step in after.trajectory.steps] == sorted(after.versions)
    assert set(after.versions) == {0, 1}
    for old, new in zip(before.trajectory.steps, after.trajectory.steps, strict=True):
        assert np.array_equal(old.outcome, new.outcome) == (new.version == 0)
