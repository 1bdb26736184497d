import json
import shutil

import pytest
import torch

from milepost.errors import InputError
from tests.checkpoints.folders import contents

MOMENT = "optimizer/squares/model.safetensors"


def replace(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def refusal(run, *overrides):
    before = contents(run.path)
    with pytest.raises(InputError) as error:
        run.find_start(*overrides)
    assert contents(run.path) == before
    return str(error.value)


def test_a_new_run_starts_at_zero_and_creates_nothing(run):
    start = run.find_start()
    start.check_input("data.path", "anything")
    assert (start.step, start.finished, start.parts, run.warnings) == (0, False, {}, [])
    assert not run.path.exists()


def test_a_folder_with_no_results_is_reused_whatever_its_config(run):
    assert run.train(0).find_start("train.lr=0.5").step == 0


def test_a_run_that_died_before_its_first_checkpoint_starts_again_with_the_same_settings(run):
    run.train(1)
    assert "train.lr was 0.01, and is now 0.5" in refusal(run, "train.lr=0.5")
    assert "data.path was" in refusal(run, "data.path=/moved/a.jsonl")
    assert run.find_start().step == 0
    assert "starts again" in run.warnings[0]
    (run.path / "config.toml").unlink()
    assert "config.toml is missing" in refusal(run)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda path: flip_last_bit(path / "model.safetensors"), "model.safetensors does not match"),
        (lambda path: flip_last_bit(path / MOMENT), f"{MOMENT} does not match"),
        (lambda path: flip_last_bit(path / "tokenizer.json"), "tokenizer.json does not match"),
        (lambda path: (path / MOMENT).write_bytes(b"cut"), f"{MOMENT} has 3 bytes"),
        (lambda path: (path / MOMENT).unlink(), MOMENT),
        (lambda path: (path / "manifest.json").unlink(), "manifest.json"),
        (lambda path: (path / "manifest.json").write_bytes(b"\xff{"), "not a manifest"),
        (lambda path: (path / "manifest.json").write_text("[]"), "not a manifest"),
        (lambda path: replace(path / "manifest.json", b'"updates": 4', b'"updates": 5'), "does not match"),
        (
            lambda path: shutil.copytree(path.with_name("step-000002"), path, dirs_exist_ok=True),
            "holds step 2",
        ),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(run, damage, complaint):
    damage(run.train(4).checkpoint(4))
    run.train(4, "checkpoint.keep=1")
    (warning,) = run.warnings
    assert "step-000004 is damaged" in warning
    assert complaint in warning
    assert (run.start.step, run.saved()) == (2, ["4", "4.damaged"])


def test_a_run_with_no_intact_checkpoint_is_refused_rather_than_started_again(run):
    run.train(4)
    for step in (2, 4):
        flip_last_bit(run.checkpoint(step) / MOMENT)
    assert refusal(run).count("is damaged") == 2


def test_a_newer_format_is_not_taken_for_damage(run):
    replace(run.train(4).checkpoint(4) / "manifest.json", b'"format_version": 1', b'"format_version": 2')
    assert "format version 2, which is newer" in refusal(run)


def test_every_forbidden_change_is_named_and_a_refusal_leaves_even_damage_in_place(run):
    flip_last_bit(run.train(4).checkpoint(4) / MOMENT)
    assert refusal(run, "train.lr=0.5", "rollout.top_k=5", "run.steps=1", "rollout.engines=2").splitlines()[
        1:
    ] == [
        "  rollout.top_k was unset, and is now 5",
        "  train.lr was 0.01, and is now 0.5",
        "  run.steps is 1, but the run has already done 2",
        "Change them back to resume it, or set run.dir to a new folder to start another run.",
    ]


def test_editing_the_saved_config_file_does_not_hide_a_change(run):
    replace(run.train(2).path / "config.toml", b"lr = 0.01", b"lr = 0.5")
    assert "train.lr was 0.01" in refusal(run, "train.lr=0.5")


def test_inputs_may_move_but_not_change(run):
    start = run.train(2).find_start("data.path=/moved/a.jsonl", "model.path=org/name")
    start.check_input("data.path", "rows")
    start.check_input("model.path", "weights")
    with pytest.raises(InputError, match=r"data\.path is /moved/a\.jsonl.* /data/a\.jsonl held"):
        start.check_input("data.path", "other rows")


def test_a_finished_run_has_nothing_to_do_and_can_be_extended(run):
    start = run.train(6, finish=True).find_start()
    assert (start.finished, start.step) == (True, 6)
    assert "train.lr was" in refusal(run, "train.lr=0.5")
    assert not run.find_start("run.steps=8").finished

    run.train(8, "run.steps=8", finish=True)
    labels = [
        json.loads((run.path / name / "milepost.json").read_text()) for name in ("final-step-000006", "final")
    ]
    assert (run.start.step, labels, run.warnings) == (6, [{"step": 6}, {"step": 8}], [])


def test_a_finished_run_cannot_be_shortened_and_says_when_it_must_repeat_steps(run):
    shutil.rmtree(run.train(6, finish=True).checkpoint(6))
    assert "run.steps is 5, but the run has already done 6" in refusal(run, "run.steps=5")
    assert run.find_start("run.steps=8").step == 4
    assert "must go on from the checkpoint of step 4" in run.warnings[0]


def test_a_finished_run_without_a_checkpoint_is_not_started_again(run):
    run.train(6, "checkpoint.keep=0", finish=True)
    assert run.find_start().finished
    assert "no checkpoint to go on from" in refusal(run, "run.steps=8")
    (run.path / "final/milepost.json").unlink()
    assert "does not say which step" in refusal(run)


def test_going_on_in_another_precision_is_reported(run):
    run.train(2).dtype = torch.bfloat16
    (warning,) = run.train(3).warnings
    assert "torch.float32 so far, and goes on in torch.bfloat16" in warning
