"""A cluster that encrypts Ray's traffic encrypts the mailboxes too, with the same certificates."""

import os
import ssl
from contextlib import suppress

from greenroom.schema.errors import HostError

_FILES = "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT"


def tls_context(*, server: bool) -> ssl.SSLContext | None:
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    certificate, key, authority = paths = [os.environ.get(name, "") for name in _FILES]
    for name, path in zip(_FILES, paths, strict=True):
        if not os.path.isfile(path):
            raise HostError(f"RAY_USE_TLS is on, but {name} names no file. Set it to an absolute path.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        # With no password, OpenSSL would prompt for one.
        context.load_cert_chain(certificate, key, password="")
        context.load_verify_locations(authority)
    except OSError as error:
        raise HostError(
            f"The TLS files cannot be used ({error}). {', '.join(_FILES)} name a certificate, "
            "its unencrypted key and its authority, each as PEM."
        ) from None
    return context


def require_certificate_for(ip: str) -> None:
    """Shake hands with ourselves, in memory. Ray would keep trying a certificate that it rejects for minutes."""
    client, server = tls_context(server=False), tls_context(server=True)
    if not (client and server):
        return
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=ip), server.wrap_bio(up, down, server_side=True)
    try:
        for end in ends * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        raise HostError(
            f"The certificate in RAY_TLS_SERVER_CERT is refused ({getattr(error, 'verify_message', error)}). "
            f"It must be signed by RAY_TLS_CA_CERT, serve both clients and servers, and name IP:{ip}."
        ) from None
