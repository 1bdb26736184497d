"""From named sets of prompts to one result each."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from milepost.config import EvalConfig
from milepost.evaluation.deadline import Deadline
from milepost.evaluation.estimates import estimate
from milepost.evaluation.results import Measured, NotMeasured, Result, Skipped
from milepost.trace import Episode, Group

Sets = Mapping[str, Callable[[], Awaitable[list[Group]]]]
"""For each name, a function that rolls out and scores one group per prompt."""


async def measure_sets(
    sets: Sets, config: EvalConfig, *, version: int | None = None, deadline: Deadline | None = None
) -> list[Result]:
    """One set after another. With a `version`, a set that any other weights had a part in is skipped."""
    deadline = deadline or Deadline(config.timeout_s)
    results: list[Result] = []
    for name, roll_out in sets.items():
        try:
            groups = await deadline.run("Rolling out", roll_out)
            episodes = [episode for group in groups for episode in group.episodes]
            if version is not None:
                _check_version(episodes, version)
            _check_any_scored(episodes)
            results.append(Measured(name, estimate(groups, config), episodes))
        except NotMeasured as reason:
            results.append(Skipped(name, str(reason)))
    return results


def _check_version(episodes: Sequence[Episode], version: int) -> None:
    for episode in episodes:
        if others := episode.versions() - {version}:
            raise NotMeasured(
                f"Episode {episode.id} was computed with the weights of step {min(others)}, "
                f"so its score is not that of step {version}."
            )


def _check_any_scored(episodes: Sequence[Episode]) -> None:
    if all(episode.score.reward is None for episode in episodes):
        failures = (episode.score.failure for episode in episodes if episode.score.failure)
        why = next(failures, "The reward returned None for each.")
        raise NotMeasured(f"None of the {len(episodes)} episodes was scored. {why}")
