"""A text file's bytes to text."""

import codecs
import re

from milepost.errors import InputError

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It starts with UTF-16's mark, so it comes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Western text has an accent here and there. Whole words of high bytes are Cyrillic, Chinese or the like.
OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")


def decode(data: bytes) -> str:
    """The text, with a line feed for every kind of line end."""
    encoding = _evident_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or not _is_windows_1252(data):
            line = error.object[: error.start].decode(error.encoding, "ignore").count("\n") + 1
            raise InputError(
                f"line {line}: not valid {error.encoding.upper()}, and no other encoding is certain. "
                "Save the whole file as UTF-8."
            ) from None
        text = data.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _evident_encoding(data: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of its first character.
    if data[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if data[:1] == b"\0" else "utf-8"


def _is_windows_1252(data: bytes) -> bool:
    partly_utf8 = not data.decode("utf-8", "ignore").isascii()
    return not (partly_utf8 or OTHER_SCRIPT.search(data) or "\ufffd" in data.decode("cp1252", "replace"))
