"""Short digests, by which two processes find out whether they mean the same thing."""

import hashlib
import json


def digest(*values: object) -> str:
    """Of values that are fit for JSON."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
