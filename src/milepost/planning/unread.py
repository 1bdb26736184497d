"""A model that is known by its config.json alone."""

from milepost.errors import InputError
from milepost.models import Pretrained
from milepost.models.files import CONFIG, ModelFiles
from milepost.models.general.naming import Naming
from milepost.models.pretrained import architecture_of, open_tokenizer, read_blueprint
from milepost.models.vision.processor import TEXT_ONLY


class Unread(Pretrained):
    """It can be built without weights, which is enough to count an adapter or a low precision."""

    def __init__(self, name: str, trusts_code: bool) -> None:
        self.name, self.trusts_code = name, trusts_code
        self._files = files = ModelFiles(name)
        self.is_fp8, self.has_tower = files.is_fp8, "vision_config" in files.read_json(CONFIG)
        blueprint = read_blueprint(files, trusts_code)
        try:
            self.architecture = architecture_of(blueprint, TEXT_ONLY)
        except Exception as error:
            raise files.refusal(str(error)) from error
        self._naming = Naming({}, {}, {})  # Or it would be read from the weights' files.

    def has_tokenizer(self) -> bool:
        try:
            open_tokenizer(self._files, self.trusts_code)
        except InputError:
            return False
        return True
