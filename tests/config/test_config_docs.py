"""The tables in docs/config.md come from the types. Run as a module, this writes them."""

import json
import re
from pathlib import Path

import pytest

from milepost.config import load_config
from milepost.config.keys import KEYS, SECTIONS

PAGE = Path(__file__).parents[2] / "docs" / "config.md"


def default(key):
    if key == "run.dir":
        return "`runs/<file's stem>`"
    if KEYS[key].is_required() or key == "data.path":
        return "required"
    value = KEYS[key].get_default(call_default_factory=True)
    return "unset" if value is None else f"`{json.dumps(value)}`".replace("e-0", "e-")


def table(section):
    rows = [
        f"| `{name}` | {default(f'{section}.{name}')} | {' '.join(field.description.split())} |\n"
        for name, field in SECTIONS[section].model_fields.items()
    ]
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def documented_tables():
    return dict(re.findall(r"### \[(\w+)\]\n\n((?:\|.*\n)+)", PAGE.read_text()))


def test_the_page_lists_exactly_the_sections():
    assert list(documented_tables()) == list(SECTIONS)


@pytest.mark.parametrize("section", SECTIONS)
def test_a_sections_table_matches_its_type(section):
    assert documented_tables()[section] == table(section), "Run python -m tests.config.test_config_docs"


def test_the_example_loads(tmp_path):
    (tmp_path / "sums.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    assert load_config(tmp_path / "sums.toml").train.lr == 2e-5


if __name__ == "__main__":
    text = PAGE.read_text()
    for section, documented in documented_tables().items():
        text = text.replace(documented, table(section))
    PAGE.write_text(text)
