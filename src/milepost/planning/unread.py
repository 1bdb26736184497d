"""A model that is known by its config.json alone."""

from milepost.errors import InputError
from milepost.models import Pretrained
from milepost.models.files import CONFIG
from milepost.models.general.blueprint import Blueprint
from milepost.models.general.naming import Naming
from milepost.models.pretrained import open_tokenizer
from milepost.models.vision.processor import TEXT_ONLY, Vision


class Unread(Pretrained):
    """It can be built without weights, which is enough to count an adapter or a low precision."""

    def __init__(self, name: str, trusts_code: bool) -> None:
        super().__init__(name, trusts_code, vision=TEXT_ONLY)
        self.has_tower = "vision_config" in self._files.read_json(CONFIG)

    def _open_beyond_config(self, blueprint: Blueprint, vision: Vision) -> None:
        self._naming = Naming({}, {}, {})  # Or it would be read from the weights' files.

    def has_tokenizer(self) -> bool:
        try:
            open_tokenizer(self._files, self.trusts_code)
        except InputError:
            return False
        return True
