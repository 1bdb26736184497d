"""What is kept of a denoising: the steps that are trained, and the pixels that are scored.

Latents are fp32 and `[samples, channels, frames, height, width]`. An image has one frame. A noise level
`sigma` runs from 1, which is pure noise, to 0.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from milepost.content import images_in, pieces_of
from milepost.trace import Episode, Example, Floats

if TYPE_CHECKING:
    import PIL.Image

Pixels = NDArray[np.uint8]
Encoding = dict[str, NDArray[Any]]
"""A prompt as the transformer takes it, by the names of its arguments."""


class Stride(NamedTuple):
    """One step of a schedule."""

    sigma: float
    next_sigma: float
    timestep: float
    """What the transformer is told of `sigma`."""
    diffusion: float = 0.0
    """The noise that the step adds, as a variance for each unit of sigma."""


class Move(NamedTuple):
    """A noisy step of the reverse process, which Flow-GRPO treats as an action."""

    stride: Stride
    version: int
    latents: Floats
    outcome: Floats
    logprobs: Floats
    """For each sample, the outcome's log-density, as a mean over its elements."""


class Probe(NamedTuple):
    """Finished samples that were noised again, and what the weights that drew them predict there."""

    stride: Stride
    version: int
    clean: Floats
    noise: Floats
    velocity: Floats


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Of samples that were denoised together. A trainer passes them together too, and gets the same bits."""

    prompt: Encoding
    negative: Encoding | None
    """If the trained steps were guided."""
    steps: tuple[Move | Probe, ...]


class Drawn(NamedTuple):
    trajectory: Trajectory
    pixels: Pixels
    """`[samples, frames, height, width, 3]`."""
    are_finite: list[bool]
    versions: list[int]
    """Of the weights, in each forward pass."""


@dataclass(frozen=True, eq=False)
class DiffusionEpisode(Episode):
    """One image or video. This is what a diffusion model's reward receives."""

    pixels: Pixels = field(default_factory=lambda: np.zeros((0, 0, 0, 3), np.uint8), repr=False)
    """`[frames, height, width, 3]`, in RGB from 0 to 255."""
    seed: int = 0
    drawn_by: tuple[int, ...] = ()
    """The version of the weights in each forward pass."""
    trajectory: Trajectory | None = field(default=None, repr=False)
    """Rewards are not sent it."""
    row: int = 0
    """Its place among the trajectory's samples."""

    @property
    def prompt(self) -> str:
        return caption_of(self.example)

    @property
    def frames(self) -> list[PIL.Image.Image]:
        import PIL.Image

        return [PIL.Image.fromarray(frame) for frame in self.pixels]

    @property
    def image(self) -> PIL.Image.Image:
        """Of a video, it would hide all but one frame, and so is an error."""
        if len(self.pixels) != 1:
            raise AttributeError(f"this episode is a video of {len(self.pixels)} frames. Read episode.frames")
        return self.frames[0]

    @property
    def references(self) -> list[PIL.Image.Image]:
        """Its row's own images, if `data.image_key` names their column."""
        return [image.pil() for image in images_in(self.example.messages)]

    @property
    def version(self) -> int:
        return min(self.drawn_by)

    def versions(self) -> set[int]:
        return set(self.drawn_by)


def caption_of(example: Example) -> str:
    pieces = pieces_of(example.messages[-1]["content"])
    return "".join(piece for piece in pieces if isinstance(piece, str))
