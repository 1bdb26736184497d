import io
import shutil

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from milepost import ClipScorer, DiffusionEpisode, Example, InputError
from milepost.tasks.loading import load_reward
from milepost.trace import Trace
from tests.support.models import byte_tokenizer
from tests.support.pipelines import hub_folder

RNG = np.random.default_rng(0)


def episode_of(pixels, prompt="a cat"):
    return DiffusionEpisode(
        "0", Example("0", [{"role": "user", "content": prompt}]), Trace(()), "", "stop", pixels=pixels
    )


def noise(frames=1):
    return RNG.integers(256, size=(frames, 24, 32, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder, layers = tmp_path_factory.mktemp("clip"), {"num_hidden_layers": 1, "num_attention_heads": 2}
    layers |= {"hidden_size": 16, "intermediate_size": 16}
    text = layers | {"vocab_size": 258, "max_position_embeddings": 12, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=layers | {"image_size": 16, "patch_size": 8}
    )
    torch.manual_seed(0)
    transformers.CLIPModel(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    transformers.CLIPProcessor(images, byte_tokenizer()).save_pretrained(folder)
    return folder


def test_jpeg_is_minus_a_frames_kilobytes():
    reward, busy, plain = load_reward("jpeg"), noise(), np.zeros_like(noise())
    PIL.Image.fromarray(busy[0]).save(file := io.BytesIO(), "jpeg", quality=95)
    assert reward(episode_of(busy)) == -len(file.getvalue()) / 1000 < reward(episode_of(plain))
    both = reward(episode_of(np.concatenate([busy, plain])))
    assert both == pytest.approx((reward(episode_of(busy)) + reward(episode_of(plain))) / 2)


def test_a_clip_score_is_the_scaled_cosine_alone_in_a_group_and_over_frames(clip):
    scorer, model = ClipScorer(str(clip), "cpu"), transformers.CLIPModel.from_pretrained(clip)
    processor = transformers.AutoProcessor.from_pretrained(clip)

    @torch.no_grad()
    def expected(episode):
        text = model.get_text_features(
            **processor(text=[episode.prompt[:11]], return_tensors="pt")
        ).pooler_output
        frames = model.get_image_features(
            **processor(images=episode.frames, return_tensors="pt")
        ).pooler_output
        return (model.logit_scale.exp() * torch.cosine_similarity(text, frames)).mean().item()

    episodes = [
        episode_of(noise(2), prompt) for prompt in ("a cat", "a prompt that is far too long", "a cat")
    ]
    assert scorer(episodes) == pytest.approx(list(map(expected, episodes)), abs=1e-4)
    assert scorer(episodes[1]) == pytest.approx(expected(episodes[1]), abs=1e-4)


@pytest.mark.long
def test_a_run_is_scored_by_a_clip_model_in_a_worker(train, clip, tmp_path):
    (tmp_path / "liked.py").write_text(f"import milepost\nreward = milepost.ClipScorer({str(clip)!r}, 'cpu')")
    run = train("run", "task.reward=jpeg", f"task.group_reward={tmp_path / 'liked.py'}:reward", "run.steps=1")
    assert run.column("reward/unscored") == [0]
    assert run.column("grad_norm")[0] > 0


@pytest.mark.long
def test_pickscore_is_the_scorer_of_that_name(train, clip, tmp_path, monkeypatch):
    """A random CLIP stands in for its weights."""
    shutil.copytree(clip, hub_folder(tmp_path / "hub", "yuvalkirstain/PickScore_v1"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "liked.py").write_text(f"import milepost\nreward = milepost.ClipScorer({str(clip)!r})")
    built_in, own = (
        train(name, f"task.reward={reward}", "run.steps=1").column("reward/mean")
        for name, reward in (("built-in", "pickscore"), ("own", f"{tmp_path / 'liked.py'}:reward"))
    )
    assert built_in == own != [None]


def test_a_model_that_is_no_scorer_is_named(tiny):
    with pytest.raises(InputError, match="does not embed both text and images"):
        ClipScorer(str(tiny))


def test_a_videos_image_is_no_silent_first_frame():
    assert episode_of(noise()).image.size == (32, 24)
    with pytest.raises(AttributeError, match=r"Read episode\.frames"):
        _ = episode_of(noise(2)).image
