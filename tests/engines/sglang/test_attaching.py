"""What is refused at start-up, through the public commands, and before anything on the server changes."""

import json

import pytest

import milepost
from milepost.assembly import evaluate_model
from milepost.config import load_config
from tests.support.models import save_model
from tests.support.runs import PROMPTS, write_config
from tests.support.sglang_servers import KEY_VARIABLES, attached_to, shared_server

pytestmark = pytest.mark.environment("sglang")


@pytest.fixture
def real(monkeypatch):
    for name, key in KEY_VARIABLES.items():
        monkeypatch.setenv(name, key)
    return shared_server()


@pytest.fixture
def refusal(real, tmp_path):
    def refusal(*overrides, model=real.model):
        before = real.checksum(), real.label
        with pytest.raises(milepost.InputError) as caught:
            milepost.train(
                write_config(tmp_path, model, PROMPTS),
                [*attached_to(real), "weights.transport=broadcast", *overrides],
            )
        assert (real.checksum(), real.label, real.is_paused) == (*before, False)
        return str(caught.value)

    return refusal


def test_an_unreachable_url_is_named(real, refusal):
    nobody = "http://127.0.0.1:30199"
    message = refusal(f"sglang.urls={json.dumps([real.url, nobody])}")
    assert f"{nobody} does not answer. Start it, or correct the URL" in message


@pytest.mark.parametrize("variable", KEY_VARIABLES)
def test_a_wrong_key_is_named_and_not_shown(real, refusal, monkeypatch, variable):
    monkeypatch.setenv(variable, "a-wrong-key")
    message = refusal()
    assert (f"{real.url} refused the" in message, variable in message, "a-wrong-key" in message) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize(
    "difference", [{"seed": 1}, {"num_hidden_layers": 3}], ids=["the same shape", "another shape"]
)
def test_a_server_that_holds_another_model_keeps_it(real, refusal, tmp_path, difference):
    model = save_model(tmp_path / "model", **difference)
    message = refusal(model=model)
    assert f"{real.url} does not hold {model}" in message
    assert f"Restart it with --model-path {model} --dtype float32" in message


def test_another_precision_is_refused(refusal):
    assert "computes in float32, and this run in bfloat16" in refusal("model.precision=bf16")


def test_too_short_a_context_is_refused(refusal, tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=4096)
    assert "takes sequences of up to 522 tokens" in refusal("rollout.max_new_tokens=600", model=model)


def test_an_evaluation_scores_only_the_model_that_it_was_asked_about(real, tmp_path):
    config = write_config(tmp_path, real.model, PROMPTS)
    (native,) = evaluate_model(load_config(config))
    (attached,) = evaluate_model(load_config(config, attached_to(real)))
    assert [episode.text for episode in attached.episodes] == [episode.text for episode in native.episodes]
    assert real.label == "default"

    milepost.train(config, [*attached_to(real), "weights.transport=broadcast", "run.steps=1"])
    with pytest.raises(milepost.InputError, match=f"{real.url} does not hold {real.model}"):
        evaluate_model(load_config(config, attached_to(real)))
    evaluate_model(load_config(config, [*attached_to(real), f"model.path={tmp_path / 'run/final'}"]))
