"""Two or three turns, with a tool between them. Every other episode talks through the session's URL."""

import asyncio
import random

import aiohttp

from tests.soak.orders import Orders


async def agent(example, session):
    rng = random.Random(session.seed)
    chat = rng.choice([chat_in_process, chat_over_http])
    messages = [*example.messages, await chat(session, example.messages)]
    for _ in range(rng.randint(1, 2)):
        # A random model writes no calls, so the tool is run on whatever it has said.
        result = await count_characters(messages[-1]["content"], rng)
        messages.append({"role": "tool", "tool_call_id": "count", "content": result})
        messages.append(await chat(session, messages))


async def chat_in_process(session, messages):
    return await session.chat(messages)


async def chat_over_http(session, messages):
    url, headers = f"{session.base_url}/chat/completions", {"Authorization": f"Bearer {session.api_key}"}
    request = {"model": "policy", "messages": messages}
    async with aiohttp.request("POST", url, json=request, headers=headers, raise_for_status=True) as response:
        return (await response.json())["choices"][0]["message"]


async def count_characters(text, rng):
    """Its waits have a long tail, so that groups finish out of order and span updates."""
    await asyncio.sleep(min(0.005 * rng.paretovariate(1), 0.5))
    while Orders().hold.exists():
        await asyncio.sleep(0.1)
    return str(len(text or ""))
