"""Both ends of a direct connection prove the job's secret and the listener's token, and reveal neither.

With PACELINE_TLS they start TLS first. Unless both ends use it, or neither, the caller refuses to go on.
"""

import hmac
import secrets
import ssl
from typing import Self

from paceline.base.errors import InputError, MessageError
from paceline.channel.connection import Connection
from paceline.channel.tls import TlsIdentity, client_context
from paceline.wire.messages.channel import StartTls
from paceline.wire.messages.parameters import Challenge, Proof
from paceline.wire.messages.shards import Endpoint

_LIMIT = 1024
"""The largest message that is read from a peer who has proved nothing."""


class WrongSecret(InputError):
    @classmethod
    def of(cls, peer: Endpoint) -> Self:
        return cls(f"{peer.member} has another secret; give every service the same PACELINE_SECRET")


def new_token(secret: str | None) -> str:
    """A shard's token: random, and signed so that `check_token` needs no connection."""
    return _signed(secrets.token_hex(16), secret)


def check_token(peer: Endpoint, secret: str | None) -> None:
    """On the bus, this takes the place of `authenticate_to_listener`."""
    random, is_signed, _ = peer.token.partition(".")
    if is_signed and peer.token != _signed(random, secret):
        raise WrongSecret.of(peer)


async def authenticate_caller(
    connection: Connection, own: Endpoint, secret: str | None, tls: TlsIdentity | None
) -> None:
    if tls:
        await connection.send(StartTls(member=own.member))
        try:
            await connection.start_tls(tls.context)
        except ssl.SSLError as error:
            raise MessageError(f"a caller failed to start TLS: {error.reason}") from None
    nonce, certificate = secrets.token_bytes(16), tls.certificate if tls else b""
    await connection.send(Challenge(member=own.member, nonce=nonce))
    proof = await connection.expect(Proof, _LIMIT)
    if not hmac.compare_digest(proof.mac, _mac(secret, own, b"caller", certificate, nonce)):
        await connection.send(Proof(mac=b""))
        raise MessageError("a caller did not prove the secret")
    await connection.send(Proof(mac=_mac(secret, own, b"listener", certificate, proof.nonce)))


async def authenticate_to_listener(connection: Connection, peer: Endpoint, secret: str | None) -> None:
    challenge, certificate = await _receive_challenge(connection, peer.member)
    nonce = secrets.token_bytes(16)
    await connection.send(Proof(mac=_mac(secret, peer, b"caller", certificate, challenge.nonce), nonce=nonce))
    proof = await connection.expect(Proof, _LIMIT)
    if not hmac.compare_digest(proof.mac, _mac(secret, peer, b"listener", certificate, nonce)):
        raise WrongSecret.of(peer)


async def _receive_challenge(connection: Connection, member: str) -> tuple[Challenge, bytes]:
    """Returns the challenge, and the listener's certificate if it has one."""
    first, size = await connection.receive(limit=_LIMIT)
    if size or not isinstance(first, Challenge | StartTls):
        raise MessageError(f"expected Challenge, not {type(first).__name__}")
    if first.member != member:
        raise ConnectionRefusedError(f"{first.member} is listening there")
    context = client_context()
    if isinstance(first, Challenge):
        if context:
            raise InputError(f"{member} does not use TLS; set PACELINE_TLS there too, or unset it here")
        return first, b""
    if not context:
        raise InputError(f"{member} uses TLS; set PACELINE_TLS here too, to a folder with its ca.crt")
    try:
        certificate = await connection.start_tls(context)
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"the certificate of {member} is not trusted: {error.verify_message}. "
            "It must be in date, and signed by the ca.crt in PACELINE_TLS."
        ) from None
    return await connection.expect(Challenge, _LIMIT), certificate


def _mac(secret: str | None, listener: Endpoint, role: bytes, certificate: bytes, nonce: bytes) -> bytes:
    return hmac.digest(f"{listener.token}{secret or ''}".encode() + certificate, role + nonce, "sha256")


def _signed(text: str, secret: str | None) -> str:
    return f"{text}.{hmac.digest((secret or '').encode(), text.encode(), 'sha256')[:16].hex()}"
