"""How the soak tells the run's agent, reward and evaluator to misbehave: through files in one folder."""

import json
import os
from pathlib import Path

VARIABLE = "SOAK_ORDERS"


class Orders:
    def __init__(self, folder=None):
        self.folder = folder or Path(os.environ[VARIABLE])
        self.hold = self.folder / "hold"
        """While it exists, no call of the agent's tool returns."""

    def give(self, recipient, order):
        (self.folder / f"{recipient}.receipt").unlink(missing_ok=True)
        self._write(f"{recipient}.order", order)

    def take(self, recipient, receipt):
        """The waiting order, or None. Of several processes, only one gets it."""
        path = self.folder / f"{recipient}.order"
        try:
            order = json.loads(path.read_text())
            path.unlink()
        except FileNotFoundError:
            return None
        self._write(f"{recipient}.receipt", receipt)
        return order

    def receipt(self, recipient):
        """What the taker of the latest order has left, or None."""
        path = self.folder / f"{recipient}.receipt"
        return json.loads(path.read_text()) if path.exists() else None

    def _write(self, name, value):
        draft = self.folder / f"{name}.draft"
        draft.write_text(json.dumps(value))
        draft.rename(self.folder / name)
