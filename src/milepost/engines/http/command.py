"""`milepost serve`: the same server, with its settings and its errors in the words of the command line."""

import os
import re
import secrets
from collections.abc import Callable
from socket import socket

from pydantic import ValidationError

from milepost.config.problems import describe_problems
from milepost.engines.http.serve import ServerSettings, serve
from milepost.errors import InputError, RunError
from milepost.runtime.workers import TOKEN_VARIABLE


def serve_from_flags(
    listener: socket, model: dict[str, object], rollout: dict[str, object], show: Callable[[str], None]
) -> None:
    """`model` and `rollout` hold the flags' values, under the names of the settings."""
    given_token = os.environ.get(TOKEN_VARIABLE)
    token = given_token or secrets.token_hex(16)

    def announce(description: str) -> None:
        show(description if given_token else f"Token: {token}\n{description}")

    def in_flags(message: str) -> str:
        message = message.replace("model.path: ", "").replace("model.path", "MODEL")
        setting = rf"\b(?:model|rollout)\.({'|'.join([*model, *rollout])})\b"
        return re.sub(setting, lambda match: f"--{match[1].replace('_', '-')}", message)

    try:
        settings = ServerSettings.model_validate({"model": model, "rollout": rollout})
    except ValidationError as error:
        raise InputError(in_flags(describe_problems(error)[0])) from None
    try:
        serve(settings, listener, token, announce)
    except (InputError, RunError) as error:
        raise type(error)(in_flags(str(error))) from None
