import os
from pathlib import Path

import pytest

from milepost.data import Skipped, read_examples

FOLDER = os.environ.get("MILEPOST_TEST_DATA")
pytestmark = pytest.mark.skipif(not FOLDER, reason="MILEPOST_TEST_DATA is not set")


def read(name):
    return read_examples(Path(FOLDER) / "rl" / name)


@pytest.mark.parametrize(
    ("name", "count", "label_key", "a_label"),
    [
        ("aime24.jsonl", 30, "answer", "025"),
        ("amc23.jsonl", 40, "answer", 27.0),
        ("math500.jsonl", 500, "answer", "0"),
        ("verl_deepscaler_sub.parquet", 1208, "reward_model.ground_truth", r"\frac{3}{7}"),
        ("verl_one_prompt_x128.parquet", 128, "reward_model.ground_truth", "12.8"),
    ],
)
def test_files_load_without_settings(name, count, label_key, a_label):
    dataset = read(name)
    assert len({example.id for example in dataset.examples}) == len(dataset.examples) == count
    assert dataset.label_key == label_key
    assert repr(a_label) in [repr(example.label) for example in dataset.examples]


@pytest.mark.parametrize(("name", "count"), [("gsm8k_test.jsonl", 1319), ("gsm8k_train_2000.jsonl", 2000)])
def test_gsm8k_answers_stay_whole(name, count):
    assert ["\n#### " in example.label for example in read(name).examples] == [True] * count


def test_the_empty_label_in_deepscaler_is_named():
    assert read("verl_deepscaler_sub.parquet").skipped == [Skipped("row 266", "empty label")]
