"""The job's token, which opens its dashboard. It follows from the secret, and gives nothing of it away."""

import hmac


def token_of(secret: str) -> str:
    return hmac.new(secret.encode(), b"paceline dashboard", "sha256").hexdigest()[:32]


def link_to(dashboard: str, secret: str | None) -> str:
    """For a person's eyes, and never for a log."""
    return f"{dashboard}/?token={token_of(secret)}" if secret else dashboard
