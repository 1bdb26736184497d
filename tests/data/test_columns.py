import json
import math

import pytest

from milepost.data import Skipped, read_examples
from milepost.errors import InputError

VERL = {
    "prompt": [{"role": "user", "content": "2+2?"}],
    "reward_model": {"ground_truth": "4", "style": "rule"},
    "extra_info": {"index": 7, "question": "raw"},
}


def test_labels_keep_their_type_and_spelling(save):
    labels = ["025", 27.0, 0, False, "1,000", "So 9 * 2 = 18\n#### 18", ["a", "b"], "[1, 2]"]
    dataset = read_examples(save([{"prompt": "q", "answer": label} for label in labels]))
    assert repr([example.label for example in dataset.examples]) == repr(labels)


def test_empty_rows_are_skipped_and_named_and_move_no_id(save):
    rows = [{"prompt": "q", "answer": label} for label in ["", " ", None, math.nan, []]]
    dataset = read_examples(save([*rows, {"prompt": "q"}, {"answer": 1}, {"prompt": "q", "answer": 0}]))
    assert dataset.skipped == [
        *(Skipped(f"line {line}", "empty label") for line in range(1, 7)),
        Skipped("line 7", "empty prompt"),
    ]
    assert [example.id for example in dataset.examples] == ["7"]


def test_a_file_with_every_row_skipped_is_refused(save):
    with pytest.raises(InputError, match=r"empty label: 1 \(line 1\).*leaves none"):
        read_examples(save([{"prompt": "q", "answer": ""}]))


def test_a_file_needs_no_labels(save):
    dataset = read_examples(save([{"prompt": "q", "topic": "t"}]))
    assert (dataset.label_key, dataset.columns) == (None, ["prompt", "topic"])
    assert (dataset.examples[0].label, dataset.examples[0].metadata) == (None, {"topic": "t"})


def test_better_names_win_and_the_rest_is_metadata(save):
    row = {"question": "raw", "Prompt": "q", "solution": "because", "answer": "long", "Ground Truth": "4"}
    [example] = read_examples(save([row])).examples
    assert (example.messages[0]["content"], example.label) == ("q", "4")
    assert example.metadata == {"question": "raw", "solution": "because", "answer": "long"}


@pytest.mark.parametrize(
    ("row", "setting"),
    [
        ({"question": "a", "problem": "b"}, "prompt_key"),
        ({"instruction": "Translate", "input": "chat"}, "prompt_key"),
        ({"prompt": "q", "answer": "B", "label": 1}, "label_key"),
    ],
)
def test_equal_names_that_disagree_need_a_setting(save, row, setting):
    with pytest.raises(InputError, match=f"differ at line 1. Set {setting}"):
        read_examples(save([row]))
    assert len(read_examples(save([row]), **{setting: list(row)[-1]}).examples) == 1


def test_equal_names_that_agree_or_are_empty_need_none(save):
    [example] = read_examples(save([{"question": "q", "problem": "q", "answer": "", "label": 3}])).examples
    assert (example.messages[0]["content"], example.label) == ("q", 3)


@pytest.mark.parametrize("format", ["jsonl", "parquet", "csv"])
def test_verl_layout_is_found(save, format):
    [example] = read_examples(save([VERL], format)).examples
    assert (example.id, example.messages, example.label) == ("7", VERL["prompt"], "4")
    assert list(example.metadata) == ["reward_model", "extra_info"]


@pytest.mark.parametrize(
    "row", [{"a": {"b": ["x", "y"]}}, {"a": json.dumps({"b": ["x", "y"]})}, {"a.b.0": "x", "a.b.1": "y"}]
)
def test_dotted_keys_reach_nested_values(save, row):
    [example] = read_examples(save([row]), prompt_key="a.b.0", label_key="a.b.1").examples
    assert (example.messages[0]["content"], example.label) == ("x", "y")


@pytest.mark.parametrize(
    ("row", "keys", "nearest"),
    [
        ({"qestion": "q", "n": 1}, {}, "qestion"),
        ({"prompt": "q", "result": 1}, {"label_key": "reslt"}, "result"),
        (VERL, {"label_key": "ground_truth"}, "reward_model.ground_truth"),
    ],
)
def test_a_missing_column_names_the_nearest(save, row, keys, nearest):
    with pytest.raises(InputError, match=rf"rows\.jsonl: .*_key.*Did you mean '{nearest}'"):
        read_examples(save([row]), **keys)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [(["x", "y"], ["x", "y"]), ([5.0, "6"], ["5", "6"]), ([5, "5"], ["0", "1"]), ([5, None], ["0", "1"])],
)
def test_an_id_column_is_used_only_if_it_tells_rows_apart(save, ids, expected):
    dataset = read_examples(save([{"id": value, "prompt": "q"} for value in ids]))
    assert [example.id for example in dataset.examples] == expected
