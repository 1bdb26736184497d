import codecs
from pathlib import Path

import pytest

from milepost.config import ModelConfig, load_config
from milepost.errors import InputError

MINIMAL = '[model]\npath = "org/name"\n[data]\npath = "données.jsonl"\n[task]\nreward = "math"\n'


@pytest.fixture
def file(tmp_path, monkeypatch):
    """A config in one folder, with the working directory in another."""
    for name in ("project", "cwd"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    path = tmp_path / "project" / "sums.toml"
    path.write_text(MINIMAL, encoding="utf-8")
    return path


def refusal(source, *overrides):
    with pytest.raises(InputError) as error:
        load_config(source, overrides)
    return str(error.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_a_file_reads_the_same_however_it_was_saved(file, mark, encoding, newline):
    expected = load_config(file)
    file.write_bytes(mark + MINIMAL.replace("\n", newline).encode(encoding))
    assert load_config(file) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (MINIMAL.encode("cp1252"), "Save the config as TOML in UTF-8"),
        ("[run]".encode("utf-16-le"), "Save the config as TOML in UTF-8"),
        (b"[train]\nlr: 1e-5\n", "\n  lr: 1e-5\nWrite each setting as key = value"),
        (b'[data]\npath = "C:\\Users\\me"\n', "use single quotes"),
        ("[data]\npath = \u201ca\u201d\n".encode(), "curly quotes"),
        (b"[run]\nseed = 1\nseed = 2", "seed = 2\nGive each key and each section once"),
    ],
)
def test_an_unreadable_file_is_refused_with_the_remedy(file, content, expected):
    file.write_bytes(content)
    assert expected in refusal(file)


def test_a_missing_file_is_named(file):
    assert "nowhere.toml: No such file" in refusal("nowhere.toml")


def test_paths_in_a_file_start_from_its_folder(file):
    (file.parent / "tiny").mkdir()
    text = MINIMAL.replace("org/name", "tiny").replace("math", "task.py:score")
    file.write_text(text + '[eval]\ndata = "../held_out.csv"', encoding="utf-8")
    config = load_config("../project/sums.toml")
    assert config.run.dir == file.parent / "runs" / "sums"
    assert config.model.path == str(file.parent / "tiny")
    assert config.data.path == file.parent / "données.jsonl"
    assert config.task.reward == f"{file.parent / 'task.py'}:score"
    assert config.eval.data == {"held_out": file.parent.parent / "held_out.csv"}


def test_paths_in_overrides_start_from_the_working_directory(file):
    config = load_config(file, ["run.dir=out", "task.reward=task.py:score", "model.path=./missing"])
    assert config.run.dir == Path.cwd() / "out"
    assert config.task.reward == f"{Path.cwd() / 'task.py'}:score"
    assert config.model.path == str(Path.cwd() / "missing")
    assert config.data.path.parent == file.parent


def test_hub_names_and_modules_are_not_paths(file):
    config = load_config(file, ["task.reward=package.module:score"])
    assert (config.model.path, config.task.reward) == ("org/name", "package.module:score")


def test_the_home_folder_expands(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.parent))
    assert load_config("~/sums.toml", ["data.path=~/a.csv"]).data.path == file.parent / "a.csv"


def test_a_linked_data_file_keeps_its_name(file):
    Path("blob").touch()
    Path("rows.csv").symlink_to("blob")
    assert load_config(file, ["data.path=rows.csv"]).data.path.name == "rows.csv"


def test_a_mapping_starts_from_the_working_directory_and_is_left_intact(file):
    settings = {"model": ModelConfig(path="m"), "data": {"path": Path("a.csv")}, "task": {"reward": "math"}}
    config = load_config(settings, ["data.label_key=answer"])
    assert (config.data.path, config.run.dir) == (Path.cwd() / "a.csv", Path.cwd() / "runs" / "default")
    assert settings["data"] == {"path": Path("a.csv")}


def test_a_config_can_be_loaded_again_with_overrides(file):
    assert load_config(load_config(file), ["eval.data=a.csv"]) == load_config(file, ["eval.data=a.csv"])


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("train.lr", "1e-5", 1e-5),
        ("train.lr", "1", 1.0),
        ("train.betas", "[0, 0.5]", (0.0, 0.5)),
        ("model.exact_logprobs", "false", False),
        ("model.device", "cpu", "cpu"),
        ("data.label_key", "123", "123"),
        ("data.label_key", "1.50", "1.50"),
        ("data.label_key", "true", "true"),
        ("data.label_key", '"a b"', "a b"),
        ("data.label_key", "a=b", "a=b"),
        ("rollout.stop_strings", '["\\n"]', ("\n",)),
    ],
)
def test_an_override_takes_the_type_of_its_setting(file, key, text, expected):
    section, name = key.split(".")
    assert getattr(getattr(load_config(file, [f"{key}={text}"]), section), name) == expected


def test_a_template_variable_takes_pythons_spelling_of_false(file):
    config = load_config(file, ["data.chat_template_args.enable_thinking=False"])
    assert config.data.chat_template_args["enable_thinking"] is False


def test_later_overrides_win_and_tables_merge(file):
    overrides = ["data.chat_template_args={a = 1, b = 2}", "data.chat_template_args.b=false"]
    assert load_config(file, overrides).data.chat_template_args == {"a": 1, "b": False}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.learing_rate=1e-5", "train.learing_rate is not a setting. Did you mean train.lr?"),
        ("train.learning_rate=1e-5", "Did you mean train.lr?"),
        ("learning_rate=1e-5", "learning_rate is not in a section. Did you mean train.lr?"),
        ("rollout.lr=1e-5", "Did you mean train.lr?"),
        ("train.steps=5", "Did you mean run.steps?"),
        ("train.temperature=1", "Did you mean rollout.temperature?"),
        ("eval.temprature=1", "Did you mean eval.temperature?"),
        ("model.pth=a", "Did you mean model.path?"),
        ("eval.path=a", "[eval] takes data, every, mode,"),
        ("run.zzz=1", "run.zzz is not a setting. [run] takes dir, steps"),
        ("rollouts.top_p=1", "[rollouts] is not a section. Did you mean [rollout]?"),
        ("optimizer.lr=1", "Did you mean train.lr?"),
        ("zzz.zzz=1", "The sections are run, model"),
        ("model=org/name", "model is a section, not a value. Set its keys, such as model.path."),
        ("eval.temperature=1", 'eval.data is missing. Add data = "..." under [eval].'),
        ("train.lr", "Write section.key=VALUE"),
        ("train..lr=1", "Write section.key=VALUE"),
        ("train.lr=true", "train.lr is true, but must be a finite number"),
        ("train.lr=nan", "train.lr is nan, but must be a finite number"),
        ("train.lr=0", "train.lr is 0, but must be above 0."),
        ("run.steps=true", "must be a whole number"),
        ("run.steps=2.5", "must be a whole number"),
        ('run.steps="8"', 'run.steps is "8", but must be a whole number'),
        ("run.steps=1\nseed=2", "must be a whole number"),
        ("run.dir=", "must not be empty"),
        ('data.path="data\\train.csv"', "use single quotes or forward slashes"),
        ("model.exact_logprobs=1", "must be true or false"),
        ("model.device=gpu", 'must be "auto" or "cpu" or "cuda"'),
        ("train.betas=[0.9, 1]", "train.betas holds 1, but each item must be below 1."),
        ("train.betas=[-0.1, 0.9]", "each item must be at least 0."),
        ("train.betas=[0.9]", "train.betas is [0.9], but must be a list of 2"),
        ("train.betas=[0.9, 0.9, 0.9]", "must be a list of 2"),
        ("rollout.stop_token_ids=[2, -1]", "holds -1, but each item must be at least 0."),
        ("rollout.stop_token_ids=[true]", "each item a whole number"),
        ("rollout.stop_strings=END", "must be a list in [brackets]"),
        ('rollout.stop_strings=[""]', "must not hold an empty string"),
        ("rollout.top_k=1", "nothing to learn"),
        ("rollout.top_k=2000", "must be at most 1024."),
        ("rollout.temperature=0", "nothing to learn"),
        ("rollout.samples_per_prompt=1", "nothing to be compared with"),
        ("train.updates_per_step=33", "must be at most rollout.prompts_per_step, which is 32"),
    ],
)
def test_a_bad_setting_is_refused_with_the_remedy(file, override, expected):
    assert expected in refusal(file, override)


def test_every_problem_is_listed_once_with_unknown_keys_first(file):
    file.write_text('[model]\npth = "m"\n[data]\npath = 3\n')
    heading, *problems = refusal(file).splitlines()
    assert str(file) in heading
    assert [line.split()[0] for line in problems] == ["model.pth", "model.path", "data.path"]


def test_template_variables_that_could_not_be_saved_are_refused():
    assert "only what TOML can" in refusal({"data": {"chat_template_args": {"tools": None}}})


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("run.steps = " + "9" * 5000, "more than 64 bits"),
        ("run.steps = 0x" + "f" * 5000, "run.steps holds a whole number of more than 64 bits"),
        ("train.gpus = " + "[" * 300 + "]" * 300, "train.gpus is nested more than 32 levels"),
        ("train.gpus = " + "[" * 5000 + "]" * 5000, "nested more than 32 levels"),
        ("a." * 2000 + "a = 1", "nested more than 32 levels"),
    ],
    ids=["digits", "hexadecimal", "lists", "more lists", "tables"],
)
def test_a_setting_that_could_not_be_shown_or_saved_is_refused(file, setting, expected):
    assert "with these overrides" in refusal(file, setting)
    file.write_text(f"{setting}\n{MINIMAL}", encoding="utf-8")
    assert expected in refusal(file)


def test_a_seed_may_have_64_bits(file):
    assert load_config(file, [f"run.seed={2**64 - 1}"]).run.seed == 2**64 - 1


@pytest.mark.parametrize("override", ["data.label_key=caf\udce9", "caf\udce9=1"], ids=ascii)
def test_an_argument_that_is_not_utf8_is_refused(file, override):
    assert "holds bytes that are not UTF-8" in refusal(file, override)


def test_a_folder_whose_name_is_not_utf8_is_refused(file, monkeypatch):
    monkeypatch.setattr(Path, "cwd", lambda: file.parent / "caf\udce9")
    assert "run.dir holds bytes that are not UTF-8" in refusal(file, "run.dir=here")


def test_a_null_in_a_home_folders_name_is_refused(file):
    assert "must not hold a control character" in refusal(file, 'data.path="~\\u0000"')


def test_an_override_replaces_a_datasets_task_that_is_no_table():
    settings = {"model": {"path": "org/name"}, "datasets": {"a": {"data": {"path": "a.csv"}, "task": "math"}}}
    assert load_config(settings, ["datasets.a.task.reward=math"]).dataset("a").task.reward == "math"
