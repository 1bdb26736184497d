"""Rewards, losses and evaluators of diffusion runs, as users would write them."""

import os
import time
from pathlib import Path


def brightness(episode):
    return episode.pixels.mean() / 255


def after_a_file(episode):
    while not Path(os.environ["AWAITED"]).exists():
        time.sleep(0.01)
    return brightness(episode)


def constant(episode):
    return 1.0


def bright_or_unscored(episode):
    return brightness(episode) if episode.seed % 2 else None


def what_it_sees(episode):
    width, height = episode.frames[0].size
    seen = {"frames": len(episode.frames), "width": width, "height": height, "letters": len(episode.prompt)}
    return seen | {"has_trajectory": episode.trajectory is not None}


def reference_width(episode):
    return [image.width for image in episode.references]


def signs(groups):
    return [[1.0 if e.score.reward == max(g.rewards) else -1.0 for e in g.episodes] for g in groups]


def reinforce(step):
    return -step.advantages * step.logprobs


def one_number(step):
    return step.velocity.mean()


def no_gradient(step):
    return step.advantages


def files_in(folder):
    return sum(path.is_file() for path in Path(folder).rglob("*.safetensors"))
