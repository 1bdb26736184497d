"""Whole runs with a critic."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

import milepost
from tests.support.runs import REWARDS, Finished, same_weights, two_ranks

PPO = ("algorithm.name=ppo", "algorithm.critic_lr=1e-3", "train.warmup_steps=2", "algorithm.kl_coef=0.01")


@pytest.fixture(scope="module")
def three(train):
    return train(*PPO, "run.steps=3", "checkpoint.every=1")


@torch.no_grad()
def test_the_values_are_a_linear_head_on_transformers_hidden_state_before_each_token(three, tiny):
    weights = load_file(three.path / "checkpoints/step-000002/critic/model.safetensors")
    (head,), body = weights.pop("value_head.weight"), AutoModel.from_pretrained(tiny)
    body.load_state_dict({name.removeprefix("model."): weight for name, weight in weights.items()})
    values = [
        body(torch.tensor([line["tokens"]])).last_hidden_state[0, line["loss_mask"].index(1) - 1 : -1] @ head
        for line in three.samples(3)
    ]
    assert three.column("critic/value")[::2] == [0, pytest.approx(torch.cat(values).mean().item(), abs=1e-6)]
    assert abs(three.column("critic/value")[2]) > 1e-3
    assert three.weights().keys() == load_file(tiny / "model.safetensors").keys()
    three.assert_exact()


def test_the_critic_learns_a_constant_reward_and_the_user_hears_of_it(train, capsys):
    run = train("algorithm.name=ppo", "train.lr=1e-3", f"task.reward={REWARDS}:constant", "run.steps=8")
    assert run.column("critic/loss")[0] == 0.5**2 / 2 > 4 * run.column("critic/loss")[-1]
    assert "step 1: All rewards are equal" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [(), ("lora.rank=4",)], ids=["whole", "lora"])
def test_a_resume_is_exact(train, three, lora):
    whole, broken = train(*PPO, *lora, "run.steps=3") if lora else three, train(*PPO, *lora)
    resumed = Finished(milepost.train(broken.path / "config.toml", ["run.steps=3"]))
    assert resumed.untimed_metrics() == whole.untimed_metrics()
    assert all(resumed.column("critic/grad_norm"))
    assert same_weights(resumed, whole)


@pytest.mark.parametrize("setting", ["discount=0.9", "gae_lambda=0.9", "critic_lr=1e-2"])
def test_each_setting_has_an_effect(train, three, setting):
    assert train(*PPO, f"algorithm.{setting}").column("grad_norm") != three.column("grad_norm")[:2]


def test_branching_episodes_train(play):
    run = play(*PPO, agent="branching")
    run.assert_exact()
    assert all(run.column("critic/grad_norm"))


@pytest.mark.long
@pytest.mark.parametrize("lora", [(), ("lora.rank=4",)], ids=["whole", "lora"])
def test_two_ranks_agree_with_one_and_resume_from_its_checkpoint(train, lora, device):
    settings = (*PPO, *lora, "train.lr=1e-5", f"model.device={device.type}")
    one, two = train(*settings), train(*settings, "run.steps=1")
    two = Finished(milepost.train(two.path / "config.toml", ["run.steps=2", *two_ranks(device)]))
    for name in ("grad_norm", "critic/value", "critic/grad_norm"):
        assert two.column(name) == pytest.approx(one.column(name), rel=1e-4)
    again = Finished(
        milepost.train(two.path / "config.toml", ["run.steps=3", "train.ranks=1", "train.gpus=[]"])
    )
    assert again.column("critic/value")[2] != again.column("critic/value")[1]
