"""The job's token, which opens its dashboard. It is derived from the secret, and does not reveal it."""

import hmac


def token_of(secret: str) -> str:
    return hmac.new(secret.encode(), b"paceline dashboard", "sha256").hexdigest()[:32]


def link_to(dashboard: str, secret: str | None) -> str:
    """The link holds the token, so show it to the user and never log it."""
    return f"{dashboard}/?token={token_of(secret)}" if secret else dashboard
