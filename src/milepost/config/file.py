"""A config file's bytes, as a table of settings."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from milepost.config.limits import TOO_DEEP, TOO_LARGE
from milepost.errors import InputError


def read_settings(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_show_line(text, error)}") from None
    except RecursionError:
        raise InputError(f"{path} {TOO_DEEP}") from None
    except ValueError:
        raise InputError(f"{path} {TOO_LARGE}") from None


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the config {path}: {error.strerror}. Give a TOML file's path."
        ) from None
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save the config as TOML in UTF-8.")
    return re.sub(r"\r+\n?", "\n", text)


def _show_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    # The error has no attribute for its line before Python 3.14.
    position = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(position[1]) - 1] if position else text.rstrip().rpartition("\n")[2]
    return f"\n  {line.strip()[:200]}\n{_advice(line, error)}"


def _advice(line: str, error: tomllib.TOMLDecodeError) -> str:
    if re.search("overwrite|twice", str(error)):
        return "Give each key and each section once."
    if "\\" in line:
        return "A backslash in double quotes starts an escape: use single quotes or forward slashes."
    if not line.isascii():
        return "Look for curly quotes or special spaces, and type plain ones."
    return 'Write each setting as key = value under its [section], with values like "text", 0.5 and true.'
