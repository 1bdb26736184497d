"""Teachers, local and served, and the loss that their scores make, against transformers' whole logits."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from milepost import InputError, RunError
from milepost.algorithms import policy_loss
from milepost.config import AlgorithmConfig, TrainConfig
from milepost.config.distill import TEACHER_TOKEN_VARIABLE, DistillConfig
from milepost.models import Wanted
from milepost.teachers import Faculty, LocalTeacher, ServedTeacher
from milepost.teachers import served as served_module
from milepost.trace import Episode, Example
from tests.engines.http.served import TOKEN, run, served
from tests.support.models import (
    VOCAB,
    byte_tokenizer,
    load_decoder,
    load_reference,
    make_trainer,
    named_gradients,
    random_traces,
    relative_error,
    save_model,
)
from tests.support.sglang_servers import KEYS, shared_model, shared_server

TOP_K, COEF = 5, 0.7


@pytest.fixture(scope="module")
def wise(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wise"), "llama", seed=1, hidden_size=32)


def whole_logprobs(model, traces):
    rows = []
    for span in (span for trace in traces for span, _ in trace.sampled_spans()):
        ids = torch.tensor(np.concatenate([part.tokens for part in span.path()])).long()
        rows.append(model(ids[None, :-1], logits_to_keep=len(span.tokens)).logits[0].double().log_softmax(-1))
    return torch.cat(rows)


def direct_divergence(ours, theirs, over, tokens):
    """A value for the position, whose gradient is that of the divergence or of its unbiased estimate."""
    if over == "sampled":
        ratio = (ours - ours.detach()).exp()[tokens]
        return ratio * (ours - theirs).detach()[tokens]
    sides = {"student": [ours], "teacher": [theirs], "union": [ours, theirs]}[over]
    ids = sorted({token for side in sides for token in side.topk(TOP_K).indices.tolist()})
    p, q = (torch.cat([side[ids].exp(), 1 - side[ids].exp().sum(0, keepdim=True)]) for side in (ours, theirs))
    return (p * (p / q).log()).sum()


def local(folder, device=torch.device("cpu"), dtype=torch.float32):  # noqa: B008
    model, config = load_decoder(folder, device, dtype), TrainConfig(tokens_per_microbatch=70)
    return LocalTeacher("local", model, config, ThreadPoolExecutor(1), sees_images=False)


def backward(trainer, teacher, over, traces):
    async def student(traces, wanted):
        return trainer.forward(traces, wanted=wanted)

    config = DistillConfig(
        teacher="any", over=over, coef=COEF, **{} if over == "sampled" else {"top_k": TOP_K}
    )
    episodes = [Episode(str(n), Example("", []), trace, "", "stop") for n, trace in enumerate(traces)]
    taught = asyncio.run(Faculty(config, {"default": teacher}, VOCAB).inputs(episodes, student))
    inputs = {name: torch.cat([own[name] for own in taught.values()]) for name in taught["0"]}
    start = trainer.forward(traces).logprobs
    inputs |= {"sampled_logprobs": start, "advantages": torch.zeros_like(start)}
    return trainer.forward_backward(traces, partial(policy_loss, AlgorithmConfig(name="distill")), inputs)


OVER = pytest.mark.parametrize("over", ["sampled", "student", "teacher", "union"])


@OVER
def test_loss_and_gradient_are_those_of_the_reverse_divergence(tiny, wise, over, device):
    traces = random_traces(np.random.default_rng(0), longest=12)
    trainer, reference = make_trainer(tiny, device, tokens_per_microbatch=50), load_reference(tiny)
    sums = backward(trainer, local(wise, device), over, traces).sums

    tokens = np.concatenate([span.tokens for trace in traces for span, _ in trace.sampled_spans()])
    theirs = whole_logprobs(load_reference(wise), traces).detach()
    rows = zip(whole_logprobs(reference, traces), theirs, [over] * len(tokens), tokens, strict=True)
    total = sum(direct_divergence(*row) for row in rows)
    (COEF * total).backward()
    assert (sums["teacher_kl"], sums["loss"]) == pytest.approx((total.item(), COEF * total.item()), rel=1e-4)
    expected = dict(reference.named_parameters())
    assert (
        max(relative_error(grad, expected[name].grad) for name, grad in named_gradients(trainer).items())
        < 1e-4
    )


@OVER
def test_a_teacher_equal_to_the_student_gives_no_loss_and_no_gradient_at_all(tiny, over, device, dtype):
    trainer, traces = make_trainer(tiny, device, dtype), random_traces(np.random.default_rng(1), longest=12)
    assert backward(trainer, local(tiny, device, dtype), over, traces).sums["teacher_kl"] == 0
    assert trainer.step(1).grad_norm == 0


def requests(vocab_size):
    traces = random_traces(np.random.default_rng(2), roots=2, longest=50, vocab=vocab_size)
    tokens = sum(trace.sampled_tokens for trace in traces)
    ids = torch.randint(vocab_size, (tokens, 3), generator=torch.Generator().manual_seed(0))
    return [(traces, wanted) for wanted in (Wanted(), Wanted(ids), Wanted(top_k=4), Wanted(ids, 2))]


async def assert_scores_as_a_local_one(teacher, folder, tolerance):
    asked = requests(teacher.vocab_size)
    answers = await asyncio.gather(*(teacher.score(*each) for each in asked))
    for each, scores in zip(asked, answers, strict=True):
        expected = await local(folder).score(*each)
        torch.testing.assert_close(
            scores._replace(entropies=None), expected._replace(entropies=None), rtol=0, atol=tolerance
        )


@asynccontextmanager
async def served_teacher(folder, monkeypatch, tokenizer=None, timeout_s=60):
    monkeypatch.setenv(TEACHER_TOKEN_VARIABLE, TOKEN)
    async with served(folder) as server:
        yield await ServedTeacher.open(server.url, timeout_s, tokenizer or byte_tokenizer())


def test_milepost_serve_gives_the_bits_of_a_local_teacher(wise, monkeypatch):
    async def scenario():
        async with served_teacher(wise, monkeypatch) as teacher:
            await assert_scores_as_a_local_one(teacher, wise, tolerance=0)

    monkeypatch.setattr(served_module, "_SPARSE_POSITIONS", 20)
    run(scenario())


def test_a_server_with_another_vocabulary_is_refused_and_one_that_is_gone_is_named(wise, monkeypatch):
    async def scenario():
        with pytest.raises(InputError, match=r"0 is '<s>' to it, and '<other>' to the student"):
            async with served_teacher(wise, monkeypatch, byte_tokenizer(bos="<other>")):
                pass
        async with served_teacher(wise, monkeypatch) as teacher:
            monkeypatch.setenv(TEACHER_TOKEN_VARIABLE, "wrong")
            with pytest.raises(InputError, match=TEACHER_TOKEN_VARIABLE):
                await ServedTeacher.open(teacher.url, 60, byte_tokenizer())
        with pytest.raises(RunError, match=r"within distill\.timeout_s.*cannot be reached"):
            await replace(teacher, timeout_s=0.3).score(*requests(VOCAB)[0])

    run(scenario())


@pytest.mark.environment("sglang")
def test_sglang_scores_as_a_local_teacher_does(monkeypatch):
    monkeypatch.setenv(TEACHER_TOKEN_VARIABLE, KEYS.api)
    url = shared_server().url
    teacher = asyncio.run(ServedTeacher.open(url, 120, byte_tokenizer()))
    asyncio.run(assert_scores_as_a_local_one(teacher, shared_model(), tolerance=1e-4))
    with pytest.raises(InputError, match="another vocabulary"):
        asyncio.run(ServedTeacher.open(url, 120, byte_tokenizer(bos="<other>")))
