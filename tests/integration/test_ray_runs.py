"""Whole runs on two Ray nodes, with a trainer rank and an engine on each."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import milepost
from milepost.observe import Progress
from tests.support.faults import before_training
from tests.support.ranks import rank_processes
from tests.support.ray_cluster import spread_bundles
from tests.support.runs import Finished, engines_under, survivors, wait_for, write_config

pytestmark = pytest.mark.environment("ray")
STEPS = 6


@pytest.fixture
def config(tiny, tmp_path):
    return write_config(tmp_path, tiny, [f"prompt {n}" for n in range(4 * STEPS)])


@pytest.fixture
def train_on_ray(config, nodes, monkeypatch):
    spread_bundles(monkeypatch)
    counts = [f"cluster.address={nodes.address}", "train.ranks=2", "rollout.engines=2", f"run.steps={STEPS}"]

    def train(*overrides):
        run = Finished(milepost.train(config, [*counts, *overrides]))
        run.assert_exact()
        assert sorted(run.trained_groups()) == sorted(f"0/{n}" for n in range(4 * STEPS))
        assert not rank_processes()
        assert not engines_under(os.getpid())
        return run

    return train


@pytest.fixture
def one_thread():
    """As each worker on the cluster gets. A product's last bits depend on it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_a_run_samples_as_on_one_machine_and_stays_exact(train_on_ray, config, nodes, capsys, one_thread):
    run = train_on_ray()
    both = f"the CPU and the CPU of {nodes.second}"
    output = capsys.readouterr()
    assert f"2 trainer ranks on {both}" in output.out
    assert f"2 on {both}, updated by p2p" in output.out
    assert "warning" not in output.err
    alone = Finished(milepost.train(config, [f"run.dir={config.parent / 'alone'}", "run.steps=1"]))
    assert run.samples(1) == alone.samples(1)


@pytest.mark.long
def test_a_diffusion_model_trains_exactly_on_two_nodes(nodes, monkeypatch, tmp_path, capsys):
    from tests.support import pipelines

    spread_bundles(monkeypatch)
    config = pipelines.write_config(tmp_path, pipelines.save_pipeline(tmp_path / "model", "sd3"))
    counts = [f"cluster.address={nodes.address}", "train.ranks=2", "rollout.engines=2", "run.steps=4"]
    run = Finished(milepost.train(config, counts))
    pipelines.assert_exact(run)
    assert not any(run.column("reward/unscored"))
    output = capsys.readouterr()
    assert f"2 on the CPU and the CPU of {nodes.second}, updated by p2p" in output.out
    assert "warning" not in output.err


@pytest.mark.long
def test_a_run_outlives_an_engine_then_a_rank_and_then_a_whole_node(train_on_ray, nodes, monkeypatch, capsys):
    lost, notes, note = nodes.second, [], Progress.note
    monkeypatch.setattr(Progress, "note", lambda progress, text: (notes.append(text), note(progress, text)))
    before_training(monkeypatch, 2, lambda engines: engines[0].kill())
    before_training(monkeypatch, 4, lambda _: rank_processes()[-1].kill())

    def remove_a_node(_):
        ranks = rank_processes()
        nodes.remove_second()
        # Its workers last a moment longer, in which the tiny run could finish.
        wait_for(lambda: len(survivors(ranks, timeout_s=0)) < len(ranks))
        notes[:] = [lost]

    before_training(monkeypatch, 7, remove_a_node)  # That is step 5, since 3 and 4 are trained twice.

    def waits_for_a_node():
        return lost in notes and any(text.startswith("Waiting up to") for text in notes)

    with ThreadPoolExecutor(1) as thread:  # Ray adds nodes on the main thread alone.
        training = thread.submit(train_on_ray, "checkpoint.every=2", "cluster.wait_s=200")
        wait_for(lambda: waits_for_a_node() or training.done(), timeout_s=900)
        if lost in notes:
            nodes.add_second()
        training.result()
    output = capsys.readouterr()
    assert "is being restarted, because its process ended with signal 9" in output.err
    assert output.err.count("from its last checkpoint") == 2
    assert "Resuming after step 2" in output.out
    assert f"the CPU of {nodes.second}" in output.out
    assert nodes.second != lost
