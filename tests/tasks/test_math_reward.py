import json
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from milepost.config.sections import TaskConfig
from milepost.tasks import RewardPool
from milepost.tasks.math_reward import reward
from milepost.trace import Score


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        ("025", "25", "250"),
        (27.0, "27", "270"),
        (0, "0", "1"),
        ("0", "0", "1"),
        (2.5e-5, "0.000025", "2.5"),
        ("1,000", "1000", "1"),
        (1000, "1,000", "1"),
        ("She has 2 * 617 = <<2*617=1234>>1234 of 5000.\n#### 1,234", "1234", "234"),
        ("It falls by 3.\n#### -3", "-3", "3"),
        (r"Since $x = 2$, we get $\boxed{12}$ after 3 steps.", "12", "3"),
        (["3", "4"], "4", "5"),
    ],
)
@pytest.mark.parametrize(
    "form", [r"So $\boxed{%s}$ in 7 steps.", "Add 7.\n#### %s", "Add 7, which makes %s."]
)
def test_a_label_of_any_type_accepts_its_number_in_any_form(label, right, wrong, form, episode):
    assert reward(episode(form % right, label)) == 1
    assert reward(episode(form % wrong, label)) == 0


@pytest.mark.parametrize(
    ("label", "reply", "expected"),
    [
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}", 1),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(\pi/2, 3)}", 0),
        (r"$2\sqrt{2}$", r"\boxed{\sqrt{8}}", 1),
        (r"\[ v \]", r"\boxed{v}", 1),
        (r"2\sqrt{2}", r"\boxed{2}", 0),
        (r"\text{no real roots}", r"\boxed{\text{no real roots}}", 1),
        ("18", "#### 18\nThat took 2 steps.", 1),
        ("18", "#### 1. Add\nThat makes 18.", 1),
        ("18", "#### 1\nThat makes \\boxed{18}.", 1),
        ("18", r"\boxed{17} or \boxed{18}", 0),
        ("0", "", 0),
    ],
)
def test_the_final_answer_is_compared_as_mathematics(label, reply, expected, episode):
    assert reward(episode(reply, label)) == expected


@pytest.mark.parametrize(
    "label",
    [
        None,
        "",
        " ",
        "#### ",
        [],
        float("nan"),
        {"answer": 1},
        r"\frac{1}{",
        "The answer is 1",
        "4:40 a.m.",
        r"From $1$ we get \boxed{?!}",
    ],
    ids=repr,
)
def test_a_label_without_an_answer_is_a_failure_that_names_its_row(label, episode):
    with pytest.raises(ValueError, match="label at line 7"):
        reward(episode(r"\boxed{1}", label))


def test_stalling_the_checker_scores_zero_and_a_cut_reply_scores_like_any_other(score_all, episode):
    episodes = [
        episode(r"\boxed{\frac{1}{2}}", "0.5"),
        episode(r"\boxed{9^{9^{9^{9}}}}", "1"),
        episode(r"\boxed{1} and so", "1", "length"),
        episode("Let me think", "1", "length"),
    ]
    with RewardPool(TaskConfig(reward="math", reward_workers=1, reward_timeout_s=2)) as pool:
        assert score_all(pool, episodes) == [Score(1), Score(0), Score(1), Score(0)]


def public_labels(name, key):
    if "MILEPOST_TEST_DATA" not in os.environ:
        pytest.skip("MILEPOST_TEST_DATA is not set")
    path = Path(os.environ["MILEPOST_TEST_DATA"], "rl", name)
    if path.suffix == ".parquet":
        rows = pq.read_table(path)["reward_model"].to_pylist()
    else:
        rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [row[key] for row in rows[:: len(rows) // 60 + 1]]


@pytest.mark.parametrize(
    ("name", "key", "form"),
    [
        ("gsm8k_test.jsonl", "answer", "%s"),
        ("gsm8k_train_2000.jsonl", "answer", "%s"),
        ("math500.jsonl", "answer", r"\boxed{%s}"),
        ("math500.jsonl", "solution", "%s"),
        ("aime24.jsonl", "answer", r"\boxed{%s}"),
        ("amc23.jsonl", "answer", r"\boxed{%s}"),
        ("verl_deepscaler_sub.parquet", "ground_truth", r"\boxed{%s}"),
        ("verl_one_prompt_x128.parquet", "ground_truth", r"\boxed{%s}"),
    ],
)
def test_public_labels_accept_their_own_answer_and_reject_another(name, key, form, episode):
    for label in set(public_labels(name, key)) - {"4:40 a.m."}:
        assert reward(episode(form % label, label)) == 1, label
        assert reward(episode(r"\boxed{987654}", label)) == 0, label
