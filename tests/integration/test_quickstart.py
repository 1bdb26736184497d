"""A real model: SmolLM2-135M-Instruct, from the hub."""

import re

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import milepost
from benchmarks.workloads import SMOLLM2
from tests.support.models import all_logits, load_decoder, load_reference, relative_error
from tests.support.ranks import allow_megatron
from tests.support.runs import REPOSITORY, Finished, command, read_lines


@pytest.mark.integration
def test_logits_match_transformers_on_real_weights(device):
    text = (REPOSITORY / "LICENSE").read_text()
    tokens = np.int32(AutoTokenizer.from_pretrained(SMOLLM2).encode(text)[:300])
    with torch.no_grad():
        expected = load_reference(SMOLLM2)(torch.tensor(tokens).long()[None]).logits[0]
    assert relative_error(all_logits(load_decoder(SMOLLM2, device), tokens), expected) < 1e-5


@pytest.mark.integration
def test_the_quick_start_learns_exactly_and_its_model_answers_in_plain_transformers(tmp_path):
    result = command("train", REPOSITORY / "examples/quickstart.toml", f"run.dir={tmp_path}")
    assert result.returncode == 0, result.stderr
    run = Finished(tmp_path)
    run.assert_exact()
    before, after = (line["reward"] for line in run.evals())
    assert not run.diagnoses()
    assert before < 0.5, result.stdout
    assert after >= 0.8, result.stdout
    assert accuracy(load_reference(tmp_path / "final"), tmp_path / "final") == pytest.approx(after, abs=0.05)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp8", "int4"])
def test_the_quick_start_learns_in_a_low_precision(tmp_path, precision):
    settings = [f"run.dir={tmp_path}", f"model.precision={precision}"]
    run = Finished(milepost.train(REPOSITORY / "examples/quickstart.toml", settings))
    run.assert_exact()
    before, after = (line["reward"] for line in run.evals())
    assert before < 0.65
    assert after > 0.76


@pytest.mark.long
def test_the_quick_start_learns_on_megatron_core(tmp_path, monkeypatch, device):
    allow_megatron(monkeypatch, device)
    settings = [f"run.dir={tmp_path}", f"model.device={device.type}", "train.backend=megatron"]
    run = Finished(milepost.train(REPOSITORY / "examples/quickstart.toml", settings))
    before, after = (line["reward"] for line in run.evals())
    print(before, after, max(run.column("logprob_gap/max")), sum(run.column("logprob_gap/tokens")))
    assert before < 0.5
    assert after >= 0.8


def accuracy(model, folder):
    rows = read_lines(REPOSITORY / "examples/sums_held_out.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    outputs = model.generate(**prompts, max_new_tokens=16, do_sample=False)
    replies = tokenizer.batch_decode(outputs[:, prompts["input_ids"].shape[1] :])
    right = [
        tokenizer.eos_token in reply and re.findall(r"\d+", reply)[-1:] == [row["answer"]]
        for reply, row in zip(replies, rows, strict=True)
    ]
    return np.mean(right)


@pytest.mark.long
def test_the_quick_start_learns_exactly_with_an_adapter_that_peft_loads(tmp_path):
    run = Finished(milepost.train(REPOSITORY / "examples/lora.toml", [f"run.dir={tmp_path}"]))
    run.assert_exact()
    before, after = (line["reward"] for line in run.evals())
    assert before < 0.5
    assert after >= 0.8
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "final", dtype=torch.float32)
    assert accuracy(model, tmp_path / "final") == pytest.approx(after, abs=0.05)


@pytest.mark.long
def test_a_larger_model_teaches_with_no_reward_and_an_equal_one_teaches_nothing(tmp_path):
    config = REPOSITORY / "examples/distill.toml"
    before, after = Finished(milepost.train(config, [f"run.dir={tmp_path / 'taught'}"])).evals()
    assert after["teacher_kl"] < before["teacher_kl"] - 3 * before["teacher_kl_stderr"]
    run = Finished(
        milepost.train(config, [f"run.dir={tmp_path / 'equal'}", f"distill.teacher={SMOLLM2}", "run.steps=1"])
    )
    assert run.column("teacher_kl") == run.column("grad_norm") == [0]
    assert [row["teacher_kl"] for row in run.evals()] == [0, 0]


@pytest.mark.integration
def test_no_held_out_sum_is_trained_on_in_either_order():
    train, held_out = (
        {frozenset(re.findall(r"\d+", row["question"])) for row in read_lines(REPOSITORY / "examples" / name)}
        for name in ("sums.jsonl", "sums_held_out.jsonl")
    )
    assert len(train | held_out) == len(train) + len(held_out) == 210
