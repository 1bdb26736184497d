"""An agent with a tool and a branch. Its prompts, tool and reward are as full of markup as its replies."""

import asyncio

import milepost
from tests.support.scripted import call

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></pre><b>bold</b>&amp;'
REPLY = f"{MARKUP} é→\x1b[31m\u202eend"


def script(prompt, seed):
    """What the model is made to say."""
    if "Check that" in prompt:
        return None
    return REPLY if "<s>tool" in prompt else f"<think>{MARKUP}</think>{call('look', page=MARKUP)}"


def prompts():
    return [{"id": f"<i>{n}</i>", "prompt": f"Read page {n}: {MARKUP}"} for n in range(6)]


async def look(page: str):
    """Reads a page."""
    await asyncio.sleep(0.3)
    return f"found {page}"


async def agent(example, session):
    await milepost.run_tools(session, example.messages, [look])
    await session.chat([{"role": "user", "content": "Check that."}], max_tokens=8)
    if session.seed % 4 == 0:
        raise RuntimeError(MARKUP)
    return {f"<u>{MARKUP}": session.seed % 5, "effort": 0.25}
