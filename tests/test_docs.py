"""The docs name only what exists, and the reference page lists all that is public."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from typer.main import get_command

import milepost
from milepost.cli import app
from milepost.config.keys import KEYS, SECTIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MIGRATING, REFERENCE = ROOT / "docs" / "migrating.md", ROOT / "docs" / "reference.md"
FILE_ENDINGS = ("json", "jsonl", "lock", "md", "py", "toml")
NOT_SETTINGS = {
    *("model.layers", "model.mtp"),  # Starts of tensors' names.
    *("rollout.episode", "sandbox.run", "task.examples", "task.held_out"),  # Python's attributes.
    "sglang.launch_server",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def code_in(text):
    return re.findall(r"`([^`]+)`", text)


def split_migrating():
    """Our own text, and TRL's cells. A row of a comparison ends with Miles's, verl's and TRL's."""
    rows = re.compile(r"(?:[^|\n]*\|){2}([^|\n]*)\|$", re.MULTILINE)
    text = prose_of(MIGRATING)
    return rows.sub("", text), rows.findall(text)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def listed_as_public():
    first_cells = re.findall(r"^\|([^|]*)", prose_of(REFERENCE), re.MULTILINE)
    return {name for cell in first_cells for name in code_in(cell)}


@each_page
def test_every_setting_that_a_page_names_exists(page):
    text = split_migrating()[0] if page == MIGRATING else prose_of(page)
    setting = re.compile(rf"(?<![\w./-])(?:{'|'.join(SECTIONS)})\.\w+")
    named = {name for code in code_in(text) for name in setting.findall(code)}
    unknown = named - KEYS.keys() - NOT_SETTINGS
    assert not {name for name in unknown if name.partition(".")[2] not in FILE_ENDINGS}


@each_page
def test_every_relative_link_leads_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = set(re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page)))
    assert not {link for link in links if not leads_somewhere(link)}


def test_trls_names_are_its_own():
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")

    def exists(name):
        owner, _, parameter = name.removesuffix("=)").rpartition("(")
        kind = peft.LoraConfig if owner == "LoraConfig" else getattr(trl, owner or "GRPOConfig")
        return parameter in inspect.signature(kind).parameters

    names = {code for cell in split_migrating()[1] for code in code_in(cell) if '"' not in code}
    assert {"beta", "GRPOTrainer(model=)"} < names
    assert not {name for name in names if not exists(name)}


def test_the_reference_lists_exactly_the_exports():
    listed = {name for name in listed_as_public() if re.fullmatch(r"milepost\.\w+", name)}
    assert listed == {f"milepost.{name}" for name in milepost.__all__}


def test_the_reference_lists_exactly_the_commands():
    listed = {name.split()[1] for name in listed_as_public() if name.startswith("milepost ")}
    assert listed == get_command(app).commands.keys()


@pytest.mark.parametrize("name", sorted(name for name in listed_as_public() if name.startswith("milepost.")))
def test_a_public_name_can_be_imported(name):
    module, _, member = name.rpartition(".")
    assert pkgutil.resolve_name(f"{module}:{member}").__name__ == member


def test_the_docs_and_examples_use_only_public_names():
    used = set()
    for file in [*PAGES, *(ROOT / "examples").rglob("*.py")]:
        text = file.read_text(encoding="utf-8")
        used |= set(re.findall(r"\bmilepost(?:\.\w+)+", re.sub(r"from milepost\S*", "", text)))
        for module, names in re.findall(r"from (milepost\S*) import (.*)", text):
            used |= {f"{module}.{name}" for name in names.split(", ")}
    files = {f"milepost.{ending}" for ending in FILE_ENDINGS}
    assert used - files <= listed_as_public()
