"""Compressibility, the reward of DDPO (Black et al., 2023)."""

import io
import statistics

from milepost.diffusion.trace import DiffusionEpisode

_QUALITY = 95


def reward(episode: DiffusionEpisode) -> float:
    """Minus the kilobytes of a frame as a JPEG, on average."""
    sizes = []
    for frame in episode.frames:
        frame.save(file := io.BytesIO(), "jpeg", quality=_QUALITY)
        sizes.append(file.tell())
    return -statistics.fmean(sizes) / 1000
