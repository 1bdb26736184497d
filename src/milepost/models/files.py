"""A language model's files."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from torch import Tensor

from milepost.errors import InputError
from milepost.models.quantisation.checkpoints import SECTION, is_block_fp8, unpacked
from milepost.models.repository import PIPELINE_INDEX, Repository

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth")


class ModelFiles(Repository):
    def __init__(self, name: str) -> None:
        self.name = name
        adapters = (Path(name, ADAPTER_CONFIG), Path(name, "final", ADAPTER_CONFIG))
        if any(path.is_file() for path in adapters) and not Path(name, CONFIG).exists():
            raise self.refusal(
                "it holds an adapter, not a model. Make one with `milepost export RUN_DIR OUT --merge fp32`"
            )
        try:
            super().__init__(name, CONFIG, "model.safetensors")
        except InputError:
            if self._is_a_pipeline():
                raise self.refusal(
                    "it is a diffusion pipeline, which only `train` and `eval` take. Add [diffusion]"
                ) from None
            raise

    def is_bare(self) -> bool:
        """Whether it is a folder with no weights of any kind."""
        return Path(self.name).is_dir() and not any(
            path.suffix in _WEIGHT_SUFFIXES for path in self.folder.iterdir()
        )

    @cached_property
    def is_fp8(self) -> bool:
        return is_block_fp8(self.read_json(CONFIG).get(SECTION))

    def tensors(self, wanted: Callable[[str], bool] = lambda _: True) -> Iterator[tuple[str, Tensor]]:
        """Mapped from their files. FP8 matrices are unpacked, each in its turn."""
        if self.is_fp8:
            return unpacked(dict(self._stored()), wanted)
        return ((name, tensor) for name, tensor in self._stored() if wanted(name))

    def _is_a_pipeline(self) -> bool:
        try:
            return bool(self._find(PIPELINE_INDEX))
        except (InputError, ValueError):  # The second is for what cannot be a hub name.
            return False
