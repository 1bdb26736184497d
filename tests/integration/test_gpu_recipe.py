"""The GSM8K recipe on a GPU, with random weights of Qwen3-0.6B's shape."""

import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import milepost
from benchmarks.workloads import SMOLLM2, save_random_qwen3
from milepost.schedule.lengths import ReplyLengths
from milepost.trace import Span, Trace
from tests.support.models import (
    load_reference,
    make_trainer,
    named_gradients,
    random_tokens,
    reference_logprobs,
    relative_error,
    sampled_span,
    weighted_loss,
)
from tests.support.runs import REPOSITORY, Finished, public_file, read_lines, write_lines

pytestmark = [pytest.mark.gpu, pytest.mark.long]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    tokenizer = save_random_qwen3(folder, os.environ.get("MILEPOST_TEST_TOKENIZER", SMOLLM2))
    # The recipe passes this variable, which Qwen3's own template reads.
    tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}"
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


def test_five_million_tokens_are_bit_equal(model, tmp_path, monkeypatch):
    # With nothing reserved, the cache runs out, and preempted requests are among those compared.
    monkeypatch.setattr(ReplyLengths, "reservation", lambda _: 0)
    data = public_file("rl/gsm8k_train_2000.jsonl")
    overrides = [
        f"run.dir={tmp_path / 'run'}",
        f"model.path={model[0]}",
        f"data.path={data}",
        f"eval.data={write_lines(tmp_path / 'held_out.jsonl', read_lines(data)[:8])}",
        f"task.reward={REPOSITORY / 'benchmarks/workloads.py'}:random_reward",
        "run.steps=9",
        "train.lr=2e-5",
        "rollout.prompts_per_step=352",
        f"rollout.stop_token_ids={list(range(0, 150_000, 200))}",  # Mixed lengths, about 200 on average.
        "rollout.kv_cache_tokens=90000",
    ]
    run = Finished(milepost.train(REPOSITORY / "examples/gsm8k.toml", overrides))
    totals = {name: sum(run.column(name)) for name in ("logprob_gap/tokens", "cache/preemptions")}
    print(totals, run.metrics[-1])

    run.assert_exact()
    assert totals["logprob_gap/tokens"] >= 5_000_000
    assert totals["cache/preemptions"] > 0
    for name in ("reward/std", "cache/hit_rate"):
        assert min(run.column(name)) > 0, name
    assert len({len(reply) for reply in run.replies(9)}) > 100
    trained, initial = run.weights(), load_file(model[0] / "model.safetensors")
    assert all(not torch.equal(trained[name], weight) for name, weight in initial.items() if weight.ndim == 2)


def test_gradients_are_as_close_to_fp32_as_transformers_own_bf16(model):
    folder, tokenizer = model
    rng, gpu = np.random.default_rng(0), torch.device("cuda")
    rows = read_lines(public_file("rl/gsm8k_train_2000.jsonl"))[:2]
    roots = [Span(np.int32(tokenizer.encode(row["question"]))) for row in rows]
    traces = [
        Trace((sampled_span(random_tokens(rng, n, 151936), root),)) for root in roots for n in (1, 90, 700)
    ]
    weights = torch.tensor(rng.normal(size=2 * 791), dtype=torch.float32)

    def reference_gradients(dtype):
        reference = load_reference(folder, gpu, dtype)
        (reference_logprobs(reference, traces) * weights).sum().backward()
        return {name: parameter.grad for name, parameter in reference.named_parameters()}

    def worst_error(gradients):
        return max(relative_error(gradients[name], gradient) for name, gradient in truth.items())

    def our_gradients(dtype):
        trainer = make_trainer(folder, gpu, dtype)
        trainer.forward_backward(traces, weighted_loss, {"weights": weights})
        return named_gradients(trainer)

    truth = reference_gradients(torch.float32)
    fp32, bf16 = (worst_error(our_gradients(dtype)) for dtype in (torch.float32, torch.bfloat16))
    theirs = worst_error(reference_gradients(torch.bfloat16))
    print(f"worst tensor's error: fp32 {fp32:.1e}, bf16 {bf16:.1e}, transformers in bf16 {theirs:.1e}")
    assert fp32 < 1e-4
    assert bf16 < 1.2 * theirs
