"""The names of a job's Redis keys.

Every key is `paceline:{JOB}:NAME`, so two jobs never meet and one pattern finds all that a job holds.
A member's inbox is the stream named by its id.
"""

import re
import secrets

from paceline.base.errors import InputError

MEMBERS = "members"
"""Stream: heartbeats and departures. Anyone may follow it."""
EVENTS = "events"
"""Stream: finished steps and notices. Anyone may follow it."""
EVENTS_KEPT = 4000
LEASE = "lease"
"""String: the id of the active coordinator."""
HEAD = "head"
"""String: what the job's first machine tells the others. It expires unless that machine renews it."""
BUNDLE = "bundle"
"""String: the job file and the user's code for those machines, signed with the job's secret."""
GROUP = "group"
"""Hashes, as GROUP:GENERATION: where the ranks of `allreduce` mode find each other."""
MAIN = "main"
"""String: the worker of a script that is the main one until the first group stands."""
BUS_ID = "bus-id"
"""String: a random value, which changes when Redis loses its state."""

TTL_SECONDS = 3600
"""Every key expires this long after its last use, in case no process is left to delete it."""


def replies() -> str:
    """A new stream for the replies to one process's requests."""
    return f"replies:{secrets.token_hex(6)}"


def shard_lease(index: int) -> str:
    """Hash: which process holds this standalone shard, and what its successor must restore."""
    return f"seat:{index}"


def prefix(job_id: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,128}", job_id, re.ASCII):
        raise InputError(f"the job id {job_id!r} may hold only letters, digits, '.', '_' and '-'")
    return f"paceline:{{{job_id}}}:"
