"""Whole runs whose trainer is several processes."""

import json
import os
import shutil
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import milepost
from milepost.assembly import Restarts
from milepost.checkpoints import export_run
from milepost.errors import RankLost
from milepost.schedule.scheduler import Scheduler
from tests.support.faults import before_training
from tests.support.models import all_logits, load_decoder, load_reference, relative_error
from tests.support.ranks import rank_processes
from tests.support.runs import Finished, engines_under, survivors, two_ranks, write_config, write_lines

EPOCH = sorted(f"0/{n}" for n in range(24))
UNTRAINED = {
    "mtp.fc.weight": torch.full((3, 2), 1.001),
    "model.layers.2.eh_proj.weight": torch.ones(4).half(),
}


@pytest.fixture
def with_untrained_layers(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    weights = {name: weight.clone() for name, weight in load_file(model / "model.safetensors").items()}
    save_file(weights | UNTRAINED, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return write_config(tmp_path, model, [f"prompt {n}" for n in range(24)])


def assert_untrained_layers_are_in(folder):
    weights = load_file(folder / "model.safetensors")
    torch.testing.assert_close({name: weights[name] for name in UNTRAINED}, UNTRAINED, rtol=0, atol=0)


def test_untrained_layers_survive_a_resume_and_every_export(with_untrained_layers, tmp_path):
    for steps in (1, 2):
        run = milepost.train(with_untrained_layers, [f"run.steps={steps}", "model.precision=bf16"])
    export_run(run, tmp_path / "exported", 1)
    for folder in (run / "final", run / "checkpoints/step-000002", tmp_path / "exported"):
        assert_untrained_layers_are_in(folder)


@pytest.mark.integration
def test_a_run_moves_from_one_rank_to_two_and_back_and_stays_exact(with_untrained_layers, tmp_path, device):
    config, held_out = (
        with_untrained_layers,
        write_lines(tmp_path / "held.jsonl", [{"prompt": p} for p in "abcde"]),
    )
    settings = [
        f"model.device={device.type}",
        "algorithm.kl_coef=0.1",
        "rollout.top_k=50",
    ]
    settings += [f"eval.data={held_out}"]
    milepost.train(config, [*settings, "run.steps=2"])
    run = milepost.train(config, [*settings, "run.steps=4", "eval.mode=dedicated", *two_ranks(device)])
    assert_untrained_layers_are_in(run / "final")
    assert not rank_processes()
    # The head is still the embedding, or transformers would give other logits than the engine did.
    ours, theirs = load_decoder(run / "final"), load_reference(run / "final")
    assert relative_error(all_logits(ours, [0, 5, 9]), theirs(torch.tensor([[0, 5, 9]])).logits[0]) < 1e-5

    run = Finished(milepost.train(config, [*settings, "run.steps=6"]))
    run.assert_exact()
    assert sorted(run.trained_groups()) == EPOCH
    assert [(row["step"], row["n"]) for row in run.evals()] == [(0, 5), (2, 5), (4, 5), (6, 5)]
    unbroken = Finished(
        milepost.train(config, [*settings, "run.steps=3", f"run.dir={tmp_path / 'unbroken'}"])
    )
    assert run.replies(3) == unbroken.replies(3)
    for name in ("grad_norm", "kl"):
        assert run.column(name)[2] == pytest.approx(unbroken.column(name)[2], rel=1e-4)


@pytest.mark.integration
def test_a_lost_rank_restarts_the_run_from_its_last_checkpoint(config, device, monkeypatch, capsys):
    victims = []
    before_training(monkeypatch, 4, lambda _: (victims.extend(rank_processes()), victims[1].kill()))
    settings = ["run.steps=6", "checkpoint.every=2", "train.sequence_ranks=2", f"model.device={device.type}"]
    run = Finished(milepost.train(config, [*settings, "model.precision=bf16", *two_ranks(device)]))
    run.assert_exact()
    assert sorted(run.trained_groups()) == EPOCH
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    printed = capsys.readouterr()
    assert "go on from its last checkpoint" in printed.err
    assert "signal 9" in printed.err
    assert "Resuming after step 2" in printed.out
    assert not survivors(victims, timeout_s=0)


@pytest.mark.integration
@pytest.mark.long
def test_a_rank_and_its_engine_may_die_together_and_a_signal_to_every_process_still_saves(
    config, monkeypatch
):
    next_batch, versions = Scheduler.next_batch, []

    def with_faults(scheduler, version, report):
        versions.append(version)
        if versions == [0, 1]:
            rank_processes()[1].kill(), engines_under(os.getpid())[0].kill()
        if version == 3:
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    if process.pid == os.getpid() or process not in earlier:
                        process.terminate()
        return next_batch(scheduler, version, report)

    earlier = psutil.Process().children(recursive=True)
    monkeypatch.setattr(Scheduler, "next_batch", with_faults)
    with pytest.raises(milepost.RunError, match="SIGTERM"):
        milepost.train(config, ["run.steps=6", "train.ranks=2"])
    assert versions == [0, 1, 0, 1, 2, 3]
    assert [path.name for path in (config.parent / "run/checkpoints").iterdir()] == ["step-000003"]


@pytest.mark.parametrize(("first_steps", "attempts"), [([1] * 9, 4), ([1, 1, 1, 3, 3, 3, 3, 3, 3], 7)])
def test_restarts_end_when_they_reach_no_new_checkpoint(first_steps, attempts):
    restarts, made = Restarts(), 0
    with suppress(milepost.RunError):
        while restarts.is_due():
            with restarts.after_a_lost_rank():
                restarts.begin(first_steps[made])
                made += 1
                raise RankLost("it fell over")
    assert made == attempts
