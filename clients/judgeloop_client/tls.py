"""Decides which certificate authorities the clients trust."""

import os
import ssl
from functools import lru_cache
from pathlib import Path

from judgeloop_common.errors import InputError, cause_of

CA_VARIABLE = "JUDGELOOP_CA_FILE"


def private_roots() -> str | None:
    """Return the certificates in the file at JUDGELOOP_CA_FILE, or None if it is not set."""
    if not (path := os.environ.get(CA_VARIABLE)):
        return None
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the certificate ({CA_VARIABLE}) {path}: {cause_of(error)}.") from None
    # PEM is ASCII. What else a file holds is a byte order mark, the zeros of UTF-16, or a comment.
    return content.replace(b"\0", b"").decode("ascii", "ignore")


@lru_cache(maxsize=4)  # loading the system's authorities takes longer than many a verdict
def tls_context(roots: str | None) -> ssl.SSLContext:
    """Return a TLS context that trusts these certificates, or without any the system's."""
    try:
        return ssl.create_default_context(cadata=roots)
    except ssl.SSLError:
        raise InputError(f"{CA_VARIABLE} must name a certificate in PEM form.") from None
