import json
import shutil
import struct
import sys

import pytest

import milepost
from tests.sandboxes.hosted.standins import require_no_network
from tests.support.runs import PROMPTS, Finished, write_config, write_lines


@pytest.fixture
def config(tiny, tmp_path):
    write_lines(tmp_path / "unseen.jsonl", [{"prompt": "five"}, {"prompt": "six"}])
    path = write_config(tmp_path, tiny, PROMPTS)
    path.write_text(path.read_text() + '[eval]\ndata = "unseen.jsonl"\n[checkpoint]\nevery = 2\n')
    return path


def train_with_a_lost_step(config, tracker):
    """Step 3 is run twice, with other results, as after a kill."""
    milepost.train(config, [tracker, "run.steps=3"])
    for later in ("checkpoints/step-000003", "final"):
        shutil.rmtree(config.parent / "run" / later)
    return Finished(milepost.train(config, [tracker, "run.steps=4"]))


def test_tensorboard_reads_each_step_once_and_each_evaluation_at_its_own(config):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train_with_a_lost_step(config, 'run.trackers=["tensorboard"]')
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for name in ("reward/mean", "time/step"):
        assert [event.step for event in events.Scalars(name)] == [1, 2, 3, 4]
        assert [event.value for event in events.Scalars(name)] == pytest.approx(run.column(name))
    evaluations = {event.step: event.value for event in events.Scalars("eval/unseen/reward")}
    assert evaluations == pytest.approx({row["step"]: row["reward"] for row in run.evals()})


def test_a_tracker_that_fails_costs_one_warning_and_not_the_run(config, monkeypatch, capsys):
    def fail(*_):
        raise OSError("its disk is full")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", fail)
    assert Finished(milepost.train(config, ['run.trackers=["tensorboard"]'])).column("step") == [1, 2]
    assert capsys.readouterr().err.count("its disk is full") == 1


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_gives_its_install_command_before_anything_is_written(config, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(milepost.InputError, match=rf"pip install '\.\[{name}\]'"):
        milepost.train(config, [f'run.trackers=["{name}"]'])
    assert not (config.parent / "run").exists()


def wandb_records(path):
    """Its file is a LevelDB log: blocks of 32 KiB, with 7 bytes before each piece of a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, record, block = path.read_bytes(), 7, b"", 2**15
    while (place := place + (-place % block) * (-place % block < 7)) < len(data):
        length, kind = struct.unpack_from("<HB", data, place + 4)
        record, place = record + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # Whole, or the last piece.
            yield Record.FromString(record)
            record = b""


@pytest.fixture
def wandb_home(tmp_path, monkeypatch):
    require_no_network()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    yield
    sys.modules["wandb"].teardown()


@pytest.mark.environment("wandb")
def test_weights_and_biases_gets_one_run_with_its_settings_and_true_steps(config, wandb_home, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    run = train_with_a_lost_step(config, 'run.trackers=["wandb"]')
    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    starts = [record.run for record in records if record.HasField("run")]
    assert {(start.run_id, start.project, start.display_name) for start in starts} == {
        ((run.path / "wandb/id").read_text(), "milepost", "run")
    }
    assert {item.key: json.loads(item.value_json) for item in starts[0].config.update}["train"]["lr"] == 0.01
    assert {record.metric.step_metric for record in records if record.metric.glob_name == "*"} == {"step"}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    latest = {row["step"]: row["time/step"] for row in rows if "time/step" in row}
    assert latest == dict(enumerate(run.column("time/step"), 1))
    assert [row["step"] for row in rows if "eval/unseen/reward" in row] == [0, 3, 4]


@pytest.mark.environment("wandb")
def test_without_a_login_the_run_is_refused_before_it_starts(config, wandb_home):
    with pytest.raises(milepost.InputError, match="WANDB_MODE=offline"):
        milepost.train(config, ['run.trackers=["wandb"]'])
    assert not (config.parent / "run").exists()
