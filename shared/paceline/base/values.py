"""The plain values that settings, messages and stored files are made of."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Json = dict[str, Any]
"""Fit for JSON and msgpack alike: string keys, and integers within int64."""

MOST_REPLICAS = 4096
ReplicaCount = Annotated[int, Field(ge=1, le=MOST_REPLICAS)]


class FrozenModel(BaseModel):
    """A typed value in a message or a file. Unknown fields are ignored, so a later version may add some."""

    model_config = ConfigDict(frozen=True, defer_build=True)


PORTABLE_FLAG = "PACELINE_PORTABLE"
"""A variable that is set in the processes of a job with `train.portable`."""
