"""A held-out split is evaluated one source at a time, so that each source of a mix has its own figures."""

from typing import NamedTuple

from paceline.base.values import Json
from paceline.config.data import Split


class HeldOutPart(NamedTuple):
    split: Split
    source: str | None = None
    """Its name, if the split has several."""

    def of(self, listing: Json) -> Json:
        return listing | {
            "sources": [each for each in listing["sources"] if self.source in (None, each["name"])]
        }


def parts_of(listing: Json) -> list[HeldOutPart]:
    if len(listing["sources"]) == 1 or listing["split"] == "train":
        return [HeldOutPart(listing["split"])]
    return [HeldOutPart(listing["split"], source["name"]) for source in listing["sources"]]
