"""What shows that a run was sound, and that each of its features had its effect."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file

from tests.combinations.page import named
from tests.combinations.setups import DATASETS, QUANTISED, STEPS, format_for, model_for, save_changed
from tests.support.models import load_reference
from tests.support.quantised import reference_rounding
from tests.support.runs import Finished

WARNED_OF = {
    "Asynchronous": "schedule.max_staleness",
    "Agents": "task.agent",
    "Engine processes": "rollout.engines",
    "Taking turns": "rollout.take_turns",
    "SGLang": "rollout.backend",
}
_INEXACT = named("Other models, Low-precision rollout, SGLang, Megatron Core")


@dataclass
class Seen:
    """While a run was training, and in its output."""

    ranks: int = 0
    engines: int = 0
    servers: int = 0
    """SGLang's."""
    ranks_under_ray: int = 0
    open_files: frozenset[str] = frozenset()
    sleeps: int = 0
    """Of the engines."""
    printed: str = ""
    warned: str = ""


def weights_in(folder):
    (file,) = [*folder.glob("transformer/*.safetensors"), *folder.glob("*.safetensors")]
    return load_file(file)


def assert_sound(run, features):
    assert run.column("step") == list(range(1, STEPS + 1))
    assert all(math.isfinite(loss) for loss in run.column("loss"))
    assert all(0 < norm < math.inf for norm in run.column("grad_norm"))
    assert not any(run.column("reward/unscored"))
    trained = {name: weight for name, weight in weights_in(run.path / "final").items() if weight.ndim > 1}
    if "LoRA" in features:
        moved = [bool(weight.any()) for name, weight in trained.items() if "lora_B" in name]
    else:
        start = weights_in(model_for(features))
        moved = [not torch.equal(w, start[n].to(w.dtype)) for n, w in trained.items() if "visual" not in n]
    assert fmean(moved) > 0.5  # An expert may get no token, and a pipeline's last block has unused parts.
    if "SFT" not in features:
        _assert_on_policy(run, features)


def _assert_on_policy(run, features):
    """Stale tokens have no gap to measure, but the first step has none of those."""
    measured = [row for row in run.metrics if row["logprob_gap/tokens"]]
    assert len(measured) >= (1 if "Asynchronous" in features else STEPS)
    if not features & _INEXACT:
        assert {row["logprob_gap/max"] for row in measured} == {0.0}
    elif features & QUANTISED:
        assert 0 < max(row["logprob_gap/mean"] for row in measured) < 0.3
    else:
        assert max(row["logprob_gap/max"] for row in measured) < 1e-3


def assert_effect(feature, features, run, seen):
    match feature:
        case "Asynchronous":
            assert max(run.column("staleness/max")) == 1
        case "Agents":
            assert set(run.column("episode/turns_mean")) == {2}
        case "Several datasets":
            for name in DATASETS:  # An asynchronous step takes whichever groups end first.
                assert sum(row.get(f"dataset/{name}/groups", 0) for row in run.metrics) >= STEPS - 1
        case "Experts":
            assert min(run.column("routing/load_max")) >= 1
            assert "SFT" in features or None not in run.column("routing/disagreement")
        case "Other models":
            assert "Megatron Core" in features or "It runs on transformers' modules" in seen.printed
            assert "SFT" in features or run.metrics[0]["logprob_gap/max"] > 0
        case "Images":
            assert all(any(span.get("images") for span in line["spans"]) for line in run.samples())
        case "Diffusion":
            assert min(run.column("train/loss_steps")) > 0
        case "LoRA":
            assert all("lora_" in name for name in weights_in(run.path / "final"))
        case "Several adapters":
            (other,) = (folder for folder in run.path.parent.iterdir() if folder != run.path)
            assert Finished(other).column("grad_norm") != run.column("grad_norm")
        case "PPO":
            assert min(run.column("critic/grad_norm")) > 0
        case "SFT":
            assert run.column("reward/mean") == [None] * STEPS
            assert min(run.column("loss")) > 0
            assert (seen.engines, seen.servers) == (0, 0)
        case "Distillation":
            assert min(run.column("teacher_kl")) > 0
        case "Low precision" | "Low-precision rollout":
            model, rounding = model_for(features), partial(reference_rounding, name=format_for(features))
            with_rounding = save_changed(model, run.path / "rounded", rounding)
            assert _distance(run, with_rounding) < _distance(run, model)
        case "Engine processes":
            assert seen.engines + seen.servers == 2 + ("Dedicated evaluation" in features)
        case "Taking turns":
            assert seen.sleeps >= STEPS
        case "SGLang":
            assert seen.servers
            assert not seen.engines
        case "FSDP2 ranks" | "Megatron Core":
            assert seen.ranks == 2 * (1 + ("PPO" in features))
            assert ("Megatron Core" in seen.printed) == (feature == "Megatron Core")
        case "Offloaded optimizer":
            assert any(Path(file).is_relative_to(run.path / "scratch") for file in seen.open_files)
        case "Dedicated evaluation":
            assert [(line["step"], line["n"]) for line in run.evals()] == [(0, 4), (STEPS, 4)]
            assert (run.path / "logs/evaluation-engine-0.log").exists()
        case "Ray":
            assert seen.ranks_under_ray == seen.ranks > 0
        case _:
            raise AssertionError(f"Nothing shows the effect of {feature}")


@torch.no_grad()
def _distance(run, folder):
    """Of the first step's log-probabilities from this model's. SFT records only their mean, as its loss."""
    model, expected, recorded = load_reference(folder), [], []
    for line in run.samples():
        tokens, is_trained = torch.tensor(line["tokens"]), torch.tensor(line["loss_mask"][1:]).bool()
        logprobs = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
        expected += logprobs[is_trained, 0].tolist()
        recorded += [own for own, mask in zip(line["logprobs"], line["loss_mask"], strict=True) if mask]
    if run.metrics[0]["reward/mean"] is None:
        return abs(run.metrics[0]["loss"] + fmean(expected))
    return fmean(abs(ours - theirs) for ours, theirs in zip(recorded, expected, strict=True))
