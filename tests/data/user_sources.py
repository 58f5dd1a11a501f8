"""A user's file, as the tests name it in `path`."""

from pathlib import Path

import numpy as np

import paceline


class Squares(paceline.Source):
    def __len__(self):
        return self.options.get("count", 40)

    def __getitem__(self, index):
        if index == self.options.get("bad"):
            return self.bad("it is unlucky")
        if index == self.options.get("raises"):
            raise KeyError("lost")
        return {
            "text": f"{self.split} {index}",
            "odd": np.bool_(index % 2),
            "root": np.int64(index),
            "digits": np.array([int(digit) for digit in str(index**2)]),
        }


class Streams(paceline.Source):
    def parts(self):
        return ["a", "b", "empty", "c"]

    def read(self, part):
        record = {}  # Reused, as a parser's buffer may be.
        for index in range(0 if part == "empty" else 15):
            record["text"] = f"{part} {index}"
            yield record


class Lines(paceline.Source):
    def read(self, part):
        yield from ["plain", "lone \ud800", 5, "last"]


class Pictures(paceline.Source):
    def __init__(self, options, split):
        super().__init__(options, split)
        self.files = sorted(Path(options["folder"]).glob("*/*.png"), key=lambda path: int(path.stem))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return {"image": self.files[index].read_bytes(), "label": index % 3}


class Nothing(paceline.Source):
    pass
