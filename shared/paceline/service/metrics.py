"""A figure for /metrics. Services make them when asked, so counting costs a step nothing."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Gauge(NamedTuple):
    name: str
    """Without `paceline_`. One that ends in `_total` is a counter, and any other a gauge."""
    meaning: str
    value: float
    labels: Mapping[str, str] = MappingProxyType({})
