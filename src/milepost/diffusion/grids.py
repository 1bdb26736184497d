"""Samples side by side, as WebP, which is animated for videos."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageSequence

from milepost.diffusion.trace import DiffusionEpisode
from milepost.trace import Group

_SIDE = 8
"""The most tiles along either side."""
_LEAST_TILE_PX, _MOST_TILE_PX, _GAP_PX = 96, 256, 4
_MOST_FRAMES, _FRAME_MS = 16, 125
_BACKGROUND = (128, 128, 128)


def tiled(groups: Sequence[Group]) -> list[list[DiffusionEpisode]]:
    """Those that a grid shows, by its rows. A row holds as many whole groups as fit, or the start of one."""
    shown = [[e for e in group.episodes if isinstance(e, DiffusionEpisode)][:_SIDE] for group in groups]
    in_row = _SIDE // max(map(len, shown))
    starts = range(0, len(shown), in_row)[:_SIDE]
    return [[episode for group in shown[start : start + in_row] for episode in group] for start in starts]


def draw_grid(groups: Sequence[Group]) -> bytes:
    rows = tiled(groups)
    frames, height, width, _ = rows[0][0].pixels.shape
    scale = max(1, _LEAST_TILE_PX // max(height, width)) * min(1, _MOST_TILE_PX / max(height, width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    how = PIL.Image.Resampling.NEAREST if scale > 1 else PIL.Image.Resampling.BOX
    moments = np.linspace(0, frames - 1, min(frames, _MOST_FRAMES)).round().astype(int)
    return _encoded(
        [
            _joined(
                [[PIL.Image.fromarray(e.pixels[moment]).resize(size, how) for e in row] for row in rows],
                _GAP_PX,
            )
            for moment in moments
        ]
    )


def side_by_side(left: Path, right: Path) -> bytes:
    with PIL.Image.open(left) as one, PIL.Image.open(right) as other:
        frames = ([frame.convert("RGB") for frame in PIL.ImageSequence.Iterator(own)] for own in (one, other))
        return _encoded([_joined([pair], 8 * _GAP_PX) for pair in zip(*frames, strict=False)])


def _joined(rows: Sequence[Sequence[PIL.Image.Image]], gap_px: int) -> PIL.Image.Image:
    width, height = (max(tile.size[axis] for row in rows for tile in row) + gap_px for axis in (0, 1))
    size = width * max(map(len, rows)) - gap_px, height * len(rows) - gap_px
    whole = PIL.Image.new("RGB", size, _BACKGROUND)
    for down, row in enumerate(rows):
        for across, tile in enumerate(row):
            whole.paste(tile, (across * width, down * height))
    return whole


def _encoded(frames: Sequence[PIL.Image.Image]) -> bytes:
    settings = {"save_all": True, "append_images": frames[1:], "duration": _FRAME_MS} if frames[1:] else {}
    frames[0].save(file := io.BytesIO(), "webp", quality=90, method=0, **settings)
    return file.getvalue()
