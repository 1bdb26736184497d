"""Bytes in and out: bounded JSON bodies, and server-sent events."""

import json
import re
from collections.abc import Iterable
from typing import Any

from aiohttp import web
from pydantic_core import from_json

from milepost.errors import BadRequest
from milepost.sessions.http.failures import Failure
from milepost.sessions.http.fields import Fields

MAX_BODY_BYTES = 64 * 2**20
_HIGH, _LOW = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW), re.IGNORECASE)

Json = dict[str, Any]
Event = Json | str
"""An object's `type`, if it has one, also names the event. A string is sent as it is."""


async def read_body(request: web.BaseRequest) -> Fields:
    try:
        body = _parse(await _read_bytes(request))
        json.dumps(body, allow_nan=False)  # The parser reads 1e999 as infinity, which no answer could echo.
    except ValueError as error:
        raise BadRequest(
            f"The body must be JSON, at most 200 levels deep and without NaN or infinity: {error}."
        ) from error
    except (web.RequestPayloadError, ConnectionError) as error:
        raise BadRequest(f"The body cannot be read: {error}") from error
    if not isinstance(body, dict):
        raise BadRequest("The body must be a JSON object.")
    return Fields(body)


def _parse(data: bytearray) -> object:
    """The limit on depth is this parser's own."""
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        # JavaScript leaves half a surrogate pair when it cuts a tool's output short. Escaped backslashes
        # are respelled first, so that each backslash that remains begins an escape.
        mended, count = _LONE_SURROGATE.subn(b"?", data.replace(rb"\\", rb"\u005c"))
        if not count:
            raise
    return from_json(mended, allow_inf_nan=False)


async def _read_bytes(request: web.BaseRequest) -> bytearray:
    """`request.read` would keep the body for as long as the connection idles, even past its session."""
    _check_size(request.content_length or 0)
    data = bytearray()
    while chunk := await request.content.readany():
        data += chunk
        _check_size(len(data))
    return data


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Failure(413, f"A body holds at most {MAX_BODY_BYTES // 2**20} MiB.", "request_too_large")


def encode_json(content: Json) -> bytes:
    """In ASCII, so that any string can be sent and no client finds a line break inside an event."""
    return json.dumps(content, separators=(",", ":")).encode()


def json_response(content: Json) -> web.Response:
    return web.Response(body=encode_json(content), content_type="application/json")


def encode_events(events: Iterable[Event]) -> bytes:
    return b"".join(map(_encode_event, events))


def _encode_event(event: Event) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return b"%sdata: %s\n\n" % (name.encode(), encode_json(event))
