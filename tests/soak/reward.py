"""Scores at random. On an order it hangs, in a child that only the run can end."""

import subprocess
import zlib

from tests.soak.orders import Orders


def reward(episode):
    if Orders().take("reward", {"episode_id": episode.id}):
        subprocess.run(["sleep", "infinity"], start_new_session=True)
    return zlib.crc32(episode.text.encode()) / 2**32
