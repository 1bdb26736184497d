"""A server's process, from its settings to its first accepted connection."""

import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from socket import socket

from pydantic import BaseModel, ConfigDict

from milepost import hardware
from milepost.config import LoraConfig, ModelConfig, RolloutConfig
from milepost.engines.http.loading import ServedModel
from milepost.engines.http.server import serving
from milepost.errors import InputError, RunError
from milepost.runtime.descriptors import allow_many_connections
from milepost.runtime.http import url_of
from milepost.runtime.workers import TOKEN_VARIABLE


class ServerSettings(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    model: ModelConfig
    rollout: RolloutConfig
    lora: LoraConfig | None = None


def serve_inherited(fd: int, settings_json: str) -> None:
    """Serves on a socket that the launcher listens on. A failure to start is the last of the output."""
    try:
        settings = ServerSettings.model_validate_json(settings_json)
        serve(settings, socket(fileno=fd), os.environ.get(TOKEN_VARIABLE, ""), announce=_log)
    except (InputError, RunError) as error:
        sys.exit(str(error))


def _log(text: str) -> None:
    with suppress(OSError):  # An engine needs no disk, so a full one must not keep it from restarting.
        print(text)


def serve(settings: ServerSettings, listener: socket, token: str, announce: Callable[[str], None]) -> None:
    """Until the process ends. Connections wait in the backlog while the model loads."""
    if not token or not all("!" <= character <= "~" for character in token):
        raise InputError(f"{TOKEN_VARIABLE} must be one word of printable ASCII, which a header can carry.")
    allow_many_connections()
    model = ServedModel(settings.model, settings.rollout, settings.lora)

    async def serve_forever() -> None:
        async with serving(model, listener, token):
            announce(_describe(model, listener))
            await asyncio.Event().wait()

    asyncio.run(serve_forever())


def _describe(model: ServedModel, listener: socket) -> str:
    packing = f" and {plan.format.name}" if (plan := model.architecture.quantisation) else ""
    return (
        f"{hardware.describe(model.decoder.device, model.decoder.dtype)}{packing}, "
        f"{model.architecture.context_tokens} tokens of context, {model.engine.cache_tokens} of cache.\n"
        f"Serving {model.pretrained.name} at {url_of(listener)}"
    )
