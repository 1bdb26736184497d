"""Another run's saved episodes in the place of rollout. No engine starts, and no user's code runs."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Self

from milepost.engines import EngineLost
from milepost.engines.fleet import Fleet
from milepost.engines.native.checks import check_images
from milepost.errors import InputError
from milepost.models import Architecture
from milepost.observe.samples import ROUTES_SUFFIX
from milepost.observe.saved_groups import read_groups
from milepost.observe.steps import step_name
from milepost.schedule.ledger import Batch
from milepost.schedule.stateless import Stateless
from milepost.trace import Span
from milepost.weights import Source


class Replay(Stateless):
    """Step n trains on what step n saved."""

    def __init__(
        self,
        folder: Path,
        steps: int,
        shape: Architecture,
        replays_routing: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._folder, self._shape = folder, shape
        for step in range(1, steps + 1):
            if not self._file(step).is_file():
                remedy = (
                    f"Set run.steps to {step - 1}." if step > 1 else "Give the folder of a run with samples."
                )
                raise InputError(f"rollout.replay: there is no {self._file(step)}. {remedy}")
        files = [self._file(step).with_suffix(ROUTES_SUFFIX) for step in range(1, steps + 1)]
        self._replays_routing = replays_routing
        if replays_routing and (missing := [file for file in files if not file.exists()]):
            warn(
                f"There is no {missing[0]}, so the trainer chooses its own experts, which may not be those "
                "that its run trained. Save a run with run.save_routes, or set train.replay_routing = false."
            )

    async def next_batch(self, version: int, report: Callable[[str], None]) -> Batch:
        path, shape = self._file(version + 1), self._shape
        groups = read_groups(path, self._replays_routing and path.with_suffix(ROUTES_SUFFIX).exists())
        for leaf in (leaf for group in groups for episode in group.episodes for leaf in episode.trace.leaves):
            spans = leaf.path()
            if sum(len(span.tokens) for span in spans) > shape.context_tokens or not all(
                map(self._fits, spans)
            ):
                raise InputError(f"{path} does not fit this model and context. Replay with its run's config.")
        return Batch(groups, 0, 0, Counter(), [])

    def _fits(self, span: Span) -> bool:
        try:
            check_images(span.tokens, span.images, self._shape)
        except ValueError:
            return False
        mixture = self._shape.mixture
        has_our_experts = span.routes is None or (mixture is not None and mixture.can_take(span.routes))
        return has_our_experts and int(span.tokens.max()) < self._shape.vocab_size

    def _file(self, step: int) -> Path:
        return self._folder / "samples" / f"{step_name(step)}.jsonl"


class NoFleet(Fleet):
    """Its one engine is always down, and takes any weights."""

    def __init__(self) -> None:
        super().__init__(1)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        pass

    async def update_weights(self, version: int, source: Source) -> None:
        pass

    async def sleep(self) -> None:
        pass

    async def wake(self) -> None:
        pass

    def _lose(self, engine: int, error: EngineLost) -> None:
        raise error
