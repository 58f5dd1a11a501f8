"""Reads a file as a table."""

from paceline import Loader

TABLE = {"kind": "table", "numeric_transform": "none", "shuffle": False, "batch_size": 100}


def table(path, **keys):
    batch = Loader(path, **TABLE, **keys).get_batch()
    return batch["labels"].tolist(), batch["numeric"].tolist()
