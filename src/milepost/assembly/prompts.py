"""Token ids for the examples that a user's loop brings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from milepost.assembly.inputs import Inputs, check_ids
from milepost.config import Config
from milepost.data import Dataset
from milepost.data.row import is_turn
from milepost.errors import InputError
from milepost.sessions.prompts import Prompt, encode_prompts
from milepost.trace import Example


@dataclass(frozen=True)
class Prompts:
    config: Config
    inputs: Inputs

    @property
    def examples(self) -> list[Example]:
        return [example for file in self.config.training_files for example in self.inputs.examples(file)]

    def of(self, examples: Sequence[Example]) -> list[Prompt]:
        return list(map(self._encode, examples))

    def _encode(self, example: Example) -> Prompt:
        if not isinstance(example, Example):
            raise TypeError(f"sample takes a list of milepost.Example, not of {type(example).__name__}")
        if example.dataset not in self.inputs.policies:
            raise InputError(f"Example {example.id} needs a dataset: one of {list(self.inputs.policies)}.")
        if not isinstance(example.messages, list) or not all(
            is_turn(m) or "tool_calls" in m for m in example.messages
        ):
            raise InputError(
                f'Example {example.id} needs messages like [{{"role": "user", "content": "..."}}].'
            )
        shape, pretrained = self.inputs.architecture, self.inputs.pretrained
        alone = Dataset(Path("sample"), [replace(example, where=f"example {example.id}")], [], None, [])
        settings = self.config.dataset(example.dataset).data
        prompts, skipped = encode_prompts(
            alone, pretrained.tokenizer, settings, shape.context_tokens, shape.vision
        )
        if skipped:
            raise InputError(f"Example {example.id} cannot be sampled from: {skipped[0].reason}.")
        check_ids(alone, prompts[0].example, prompts[0].tokens, pretrained)
        return prompts[0]
