"""`ctr`, at the pace that a file says."""

import time
from pathlib import Path

from paceline.model.ctr import ClickThrough


class PacedClicks(ClickThrough):
    def __init__(self, options, data):
        super().__init__(options, data)
        self.pace = Path(self.options.pop("pace"))

    def loss(self, model, batch):
        time.sleep(float(self.pace.read_text() or 0))
        return super().loss(model, batch)
