"""A config is refused with an InputError, or loads back equal from its run's folder. Nothing in it is run."""

import json
import tomllib
from pathlib import Path

import pytest
import tomli_w

from milepost.config import load_config, load_runs
from milepost.config.keys import KEYS
from milepost.errors import InputError
from milepost.observe.run_folder import RunFolder
from tests.fuzz.mutation import as_json, mutated_bytes, mutated_text, mutated_value, with_literals

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = 'model.path = "org/name"\n'
OWN = [
    """task.max_turns = 5
    datasets.math = { weight = 3, data.path = "m.jsonl", task.reward = "math" }
    datasets.code = { data = { path = "c.csv", chat_template_args.think = false }, task.agent = "a.py:agent" }
    eval.data = { "math/aime" = "aime.jsonl", code = "rows.py:held_out" }""",
    """lora.rank = 4
    task.reward = "math"
    adapters.a = { data.path = "a.jsonl", train.lr = 3e-5, eval.data = ["a.csv", "b.csv"] }
    adapters.b.datasets.x = { data.path = "b.jsonl", task.reward = "r.py:reward" }""",
    """data.path = "~/a.jsonl"
    task.reward = "math"
    rollout = { backend = "sglang", stop_strings = ["</a>"] }
    sglang = { command = ["./serve"], args = ["--tp-size", "2", "--ep=2"] }
    eval = { mode = "external", command = ["./measure", "{folder}"] }""",
    """data.path = "a.jsonl"
    algorithm.name = "distill"
    rollout.backend = "sglang"
    sglang.urls = ["http://engine.invalid:1/"]
    distill.teacher = { a = "http://teacher.invalid:1", b = "./teacher" }""",
]
FILES = [path for path in sorted(EXAMPLES.glob("**/*.toml")) if "[model]" in path.read_text()]
CONFIGS = [tomllib.loads(text) for text in [*map(Path.read_text, FILES), *(MODEL + own for own in OWN * 3)]]
PREFIXES = [""] * 6 + ["datasets.math.", "adapters.a.", "adapters.b.datasets.x."]


def as_toml(value):
    return with_literals(tomli_w.dumps(without_none(value))) if isinstance(value, dict) else as_json(value)


def without_none(value):
    if isinstance(value, dict):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    return [without_none(item) for item in value if item is not None] if isinstance(value, list) else value


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda _: None)  # It would take most of the time.

    def check(content, overrides):
        (file := tmp_path / "given.toml").write_bytes(content)
        try:
            configs = load_runs(file, overrides)
        except InputError as error:
            message = str(error)
        else:
            for config in configs.values():
                check_it_loads_back(config, tmp_path / "run")
            return True
        assert str(file) in message or "override" in message
        return False

    return check


def check_it_loads_back(config, path):
    """From `path`, wherever its own `run.dir` points."""
    config = config.model_copy(update={"run": config.run.model_copy(update={"dir": path})})
    with RunFolder(config.run) as folder:
        folder.claim()
        folder.begin(config, 0)
    assert spelt(load_config(folder.config_file)) == spelt(config)


def spelt(config):
    """As text, NaN is equal to itself, and 1 is not true."""
    return json.dumps(config.model_dump(), sort_keys=True, default=repr)


def test_files(fuzz, check):
    def draw(rng):
        config = rng.choice(CONFIGS)
        if rng.random() < 0.2:
            return mutated_bytes(rng, as_toml(config).encode(rng.choice(["utf-8", "utf-16"]))), []
        return as_toml(mutated_value(rng, config, CONFIGS)).encode(errors="replace"), []

    fuzz(draw, check, 120)


def test_overrides(fuzz, check):
    def override(rng):
        key = rng.choice(list(KEYS))
        default = KEYS[key].get_default(call_default_factory=True)
        usual = (
            default if isinstance(default, int | float | str | dict) else rng.choice([2, "a.py:f", ["./a"]])
        )
        value = mutated_value(rng, usual)
        if isinstance(value, dict) and value:
            name, value = value.popitem()
            key += f".{name}"
        text = f"{rng.choice(PREFIXES)}{key}={value if isinstance(value, str) else as_json(value)}"
        return mutated_text(rng, text) if rng.random() < 0.1 else text

    def draw(rng):
        config = rng.choice(CONFIGS)
        config = mutated_value(rng, config, CONFIGS) if rng.random() < 0.2 else config
        return as_toml(config).encode(errors="replace"), [override(rng) for _ in range(rng.choice([1, 1, 2]))]

    fuzz(draw, check, 120)
