"""The engine's side: a private copy of the weights, which follows the shared folder."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from torch import Tensor

from milepost.models import Pretrained
from milepost.weights.blocks import byte_blocks
from milepost.weights.checksum import checksums
from milepost.weights.delta import codec
from milepost.weights.delta.files import check_file, read_code, reading
from milepost.weights.delta.lineage import Step, deltas_since, from_full_version
from milepost.weights.delta.manifest import Manifest, read_manifest
from milepost.weights.delta.model_folder import lay_out
from milepost.weights.delta.scratch import Scratch
from milepost.weights.delta.threads import results_of
from milepost.weights.protocol import TransportError
from milepost.weights.shards import Piece, Spec


class Mirror:
    """It is patched in place, so finish reading `folder` or `weights()` before the next `advance`.

    While it holds no verified version, those two and `pieces` raise TransportError.
    """

    def __init__(self, model: Pretrained | None) -> None:
        """Without a `model` to describe, its folder holds the trained weights alone."""
        self._model, self._scratch = model, Scratch()
        self._folder = self._scratch.path / "model"
        self._tensors: dict[str, Tensor] = {}
        self._held: Manifest | None = None
        self._lock = threading.Lock()

    @property
    def version(self) -> int | None:
        return self._held.label.version if self._held else None

    @property
    def folder(self) -> Path:
        """A Hugging Face model folder."""
        self._verified()
        return self._folder

    @property
    def scratch(self) -> Path:
        """For files that are made from the weights. It is removed with them."""
        return self._scratch.path

    @property
    def pieces(self) -> Sequence[Piece]:
        return self._verified().pieces

    def weights(self) -> list[tuple[str, Tensor]]:
        """The trained ones, whole and mapped from `folder`. Never write to them."""
        return [(spec.name, self._tensors[spec.name]) for spec in self._verified().specs]

    def advance(self, folder: Path, version: int) -> None:
        """Blocks, on any thread. After a TransportError it holds its earlier version, or none."""
        with self._lock:
            target = read_manifest(folder, version)
            if self._held and self._held.label == target.label:
                return
            if self._held and self._held.specs == target.specs:
                # A full version may lead past the fault, or mend this copy. If not, it meets the same fault.
                with suppress(TransportError):
                    if steps := deltas_since(self._held.label, target, folder):
                        self._follow(steps, folder)
                        return
            self._follow(from_full_version(target, folder), folder)

    def close(self) -> None:
        with self._lock:
            self._held, self._tensors = None, {}
            self._scratch.remove()

    def _verified(self) -> Manifest:
        if not self._held:
            raise TransportError("the engine's copy of the weights holds no verified version")
        return self._held

    def _follow(self, steps: list[Step], folder: Path) -> None:
        for manifest, kind in reversed(steps):  # The full version is the dearest to read.
            for part in manifest.parts:
                check_file(folder / manifest.label.file_name(part.rank, kind), part.files[kind])
        target, self._held = steps[-1].manifest, None
        self._make_room(target.specs)
        for step in steps:
            list(results_of(self._patches(step, folder)))
        list(results_of(partial(self._verify, piece, target.label.version) for piece in target.pieces))
        self._held = target

    def _make_room(self, specs: list[Spec]) -> None:
        if specs != [Spec.of(name, tensor) for name, tensor in self._tensors.items()]:
            self._tensors = {}
            try:
                self._tensors = lay_out(self._model, specs, self._folder)
            except OSError as error:
                raise TransportError(
                    f"the engine cannot keep {sum(spec.nbytes for spec in specs):,} bytes of weights in "
                    f"{self._folder}: {error}. Set TMPDIR to a folder with room for them."
                ) from error
            except (KeyError, TypeError, RuntimeError) as error:
                raise TransportError(f"no model folder can hold these dtypes and shapes: {error}") from error

    def _patches(self, step: Step, folder: Path) -> Iterator[Callable[[], None]]:
        for part in step.manifest.parts:
            with reading(path := folder / step.manifest.label.file_name(part.rank, step.kind)) as file:
                for piece in part.pieces:
                    for block in byte_blocks(self._rows_of(piece)):
                        yield partial(_patch, block, read_code(file), piece, path)

    def _verify(self, piece: Piece, version: int) -> None:
        if checksums([(piece.name, self._rows_of(piece))])[piece.name] != piece.checksum:
            raise TransportError(
                f"version {version} of the weights is corrupt: {piece.name}, from row {piece.first_row}, "
                "does not match the trainer's checksum"
            )

    def _rows_of(self, piece: Piece) -> Tensor:
        whole = self._tensors[piece.name]
        return whole[piece.first_row : piece.first_row + piece.shape[0]] if piece.shape else whole


def _patch(block: Tensor, code: bytes, piece: Piece, path: Path) -> None:
    try:
        codec.apply(code, codec.as_words(block, piece.torch_dtype))
    except ValueError as error:
        raise TransportError(f"{path} is corrupt at {piece.name}: {error}") from error
