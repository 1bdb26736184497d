"""What differs between pipelines: one small adapter for each."""

from milepost.config import DiffusionConfig
from milepost.diffusion.families.family import Condition, Family
from milepost.diffusion.families.qwen_image import QwenImage
from milepost.diffusion.families.stable_diffusion import StableDiffusion3
from milepost.diffusion.families.wan import Wan
from milepost.diffusion.files import PipelineFiles

__all__ = ["Condition", "Family", "family_of"]
_FAMILIES: tuple[type[Family], ...] = (StableDiffusion3, QwenImage, Wan)


def family_of(files: PipelineFiles, config: DiffusionConfig) -> Family:
    """Raises InputError for a pipeline or a size that cannot be trained. It reads no weights."""
    name = files.index.get("_class_name")
    for family in _FAMILIES:
        if family.pipeline == name:
            return family(files, config)
    known = ", ".join(family.pipeline for family in _FAMILIES)
    raise files.refusal(f"it is a {name!r:.80}, and the pipelines that can be trained are {known}")
