"""Keeps one adapter of ours on a server, and tells the client which."""

from pathlib import Path

from milepost.engines.http.wire import Reply
from milepost.engines.sglang.client import SglangClient
from milepost.engines.sglang.labels import is_label


class _Model(Reply):
    id: str
    parent: str | None = None
    """An adapter's base."""


class _Models(Reply):
    data: list[_Model]


async def replace_adapter(client: SglangClient, name: str, folder: Path) -> None:
    """With no request under way. SGLang keys its cache by each load, so nothing older is served from it."""
    await unload_adapters(client)
    await client.connection.call("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
    client.adapter = name


async def unload_adapters(client: SglangClient) -> None:
    """Also those that a killed run has left, but none of the server's owner."""
    for model in (await client.public.ask("/v1/models", None, _Models)).data:
        if model.parent and is_label(model.id):
            await client.connection.call("/unload_lora_adapter", {"lora_name": model.id})
    client.adapter = None
