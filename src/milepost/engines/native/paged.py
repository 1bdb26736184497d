"""The engine's core for Milepost's own decoder: continuous batching over a paged cache."""

from functools import partial

from torch import Tensor

from milepost.config import RolloutConfig
from milepost.engines.native.adapters import AdapterBank
from milepost.engines.native.core import Pass
from milepost.engines.native.pages import PAGE_TOKENS, PagePool
from milepost.engines.native.routes import RouteCache
from milepost.engines.native.runner import Runner
from milepost.engines.native.sampler import draw_tokens, fill_scores
from milepost.engines.native.scheduler import Scheduler
from milepost.engines.native.sequence import Sequence
from milepost.models import Decoder


class PagedCore(Scheduler):
    can_look_ahead = True

    def __init__(
        self,
        model: Decoder,
        config: RolloutConfig,
        cache_tokens: int,
        prefill_tokens: int,
        bank: AdapterBank | None,
    ) -> None:
        pages, running = cache_tokens // PAGE_TOKENS, config.max_running_requests
        keeps_contexts, adapters = config.kv_on_update == "keep", bank.count if bank else 1
        super().__init__(PagePool(pages), running, prefill_tokens, keeps_contexts, adapters)
        self._model, self._runner = model, Runner(model, pages, running, bank)
        mixture = model.architecture.mixture
        self._routes = RouteCache(mixture, pages) if mixture else None

    def launch(self, unread: Tensor | None) -> Pass | None:
        if not (batch := self.next_batch()).chunks:
            return None
        hidden, routes = self._runner.run(batch, unread)
        if batch.scoring:
            hidden, scored = hidden[: len(batch.drawing)], hidden[len(batch.drawing) :]
            fill_scores(self._model, scored, batch.scoring)
        return Pass(
            batch.drawing,
            draw_tokens(self._model, hidden, batch.drawing) if batch.drawing else None,
            [scoring for scoring, positions in batch.scoring if positions.stop == len(scoring.tokens)],
            partial(self._routes.read, routes) if self._routes and routes else None,
        )

    def release(self) -> None:
        self.forget_cache()
        self._runner.release()

    def allocate(self) -> None:
        self._runner.allocate()

    def _release(self, sequence: Sequence) -> None:
        if self._routes:
            self._routes.hand_over(sequence)
        super()._release(sequence)
