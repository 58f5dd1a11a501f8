"""The certificates of direct connections, from the folder that PACELINE_TLS names.

A listener shows `tls.crt` and holds `tls.key`. A caller trusts `ca.crt` or, without one, `tls.crt` itself.
Names are not checked, since members come and go at any address. Instead both ends work the listener's
certificate into their proofs of the secret, so the holder of another certificate cannot pass those on.
"""

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

from paceline.base.errors import InputError

_CERTIFICATE, _KEY, _AUTHORITY = "tls.crt", "tls.key", "ca.crt"


class TlsIdentity(NamedTuple):
    context: ssl.SSLContext
    certificate: bytes
    """In DER, as a caller sees it."""


def listener_identity() -> TlsIdentity | None:
    """None where TLS is off."""
    if not (folder := _folder()):
        return None
    context = _new_context(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    with _reading(folder, f"{_CERTIFICATE} and its {_KEY}"):
        context.load_cert_chain(folder / _CERTIFICATE, folder / _KEY, password=_no_password)
        chain = (folder / _CERTIFICATE).read_text(errors="replace")
        first, *_ = re.findall(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", chain, re.DOTALL)
        return TlsIdentity(context, ssl.PEM_cert_to_DER_cert(first))


def client_context() -> ssl.SSLContext | None:
    """None where TLS is off."""
    if not (folder := _folder()):
        return None
    context = _new_context(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    with _reading(folder, f"{_AUTHORITY} or {_CERTIFICATE}"):
        has_authority = (folder / _AUTHORITY).exists()
        context.load_verify_locations(folder / (_AUTHORITY if has_authority else _CERTIFICATE))
    return context


def _folder() -> Path | None:
    return Path(name) if (name := os.environ.get("PACELINE_TLS")) else None


def _new_context(side: int) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def _no_password() -> NoReturn:
    """OpenSSL would ask the terminal."""
    raise ValueError("the key has a passphrase")


@contextmanager
def _reading(folder: Path, wanted: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(
            f"PACELINE_TLS names {folder}, which must hold {wanted} in PEM form: {error}"
        ) from None
