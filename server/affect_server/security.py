"""Where the service listens, and who may call it."""

import hashlib
import ipaddress
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from affect_server.access import read_pems
from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.tables import read_text

MAX_MESSAGE_BYTES = 16 * 2**20
MIN_KEY_CHARACTERS = 16


@dataclass(frozen=True, kw_only=True)
class TlsSettings:
    tls_cert: Path | None = flag("PEM certificate chain; turns TLS on", None)
    tls_key: Path | None = flag("its private key", None)
    client_ca: Path | None = flag("PEM authority that must have signed each client's certificate", None)

    def __post_init__(self) -> None:
        if self.client_ca and not self.tls_cert:
            raise AffectError("--client-ca needs --tls-cert and --tls-key")

    def pems(self) -> list[bytes | None]:
        """As `read_pems`."""
        return read_pems(self.client_ca, self.tls_cert, self.tls_key)


@dataclass(frozen=True, kw_only=True)
class ListenSettings(TlsSettings):
    port: int = flag("gRPC port; 0 picks a free one", 50051, low=0, high=65535)
    host: str = flag("IP address to listen on", "127.0.0.1")
    api_key_file: Path | None = flag("keys that may call, one a line; AFFECTSERVE_API_KEYS can list them too", None)
    max_connection_age_s: int | None = flag(
        "ask a client to connect anew after this long, to find new servers", None, low=1, high=86400
    )
    allow_unauthenticated: bool = flag("allow a --host beyond loopback with neither keys nor --client-ca", False)
    allow_plaintext: bool = flag("allow keys, or a --triton, beyond loopback without TLS", False)


class Secrets:
    """Keeps digests, so that the time of a look-up tells nothing about a secret."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._digests = {hashlib.sha256(secret.encode()).digest() for secret in secrets}

    def __contains__(self, offered: str) -> bool:
        return hashlib.sha256(offered.encode(errors="replace")).digest() in self._digests


def read_api_keys(path: Path | None) -> Secrets | None:
    """None if no key is asked for. A file or variable without any is an error, never an open door."""
    sources = {str(path): read_text(path).splitlines()} if path else {}
    if (listed := os.environ.get("AFFECTSERVE_API_KEYS")) is not None:
        sources["AFFECTSERVE_API_KEYS"] = listed.split(",")
    keys: list[str] = []
    for place, lines in sources.items():
        own = {at: key for at, line in enumerate(lines, 1) if (key := line.strip()) and not key.startswith("#")}
        if not own:
            raise AffectError(f"{place} holds no API key")
        for at, key in own.items():
            if not re.fullmatch(rf"[!-~]{{{MIN_KEY_CHARACTERS},}}", key):
                raise AffectError(
                    f"{place}, entry {at}: a key must be {MIN_KEY_CHARACTERS} or more printable ASCII characters, "
                    "without spaces"
                )
        keys += own.values()
    return Secrets(keys) if sources else None


def checked_host(settings: ListenSettings, has_keys: bool) -> str:
    try:
        host = ipaddress.ip_address("127.0.0.1" if settings.host == "localhost" else settings.host)
    except ValueError as error:
        raise AffectError(f"--host must be an IP address; got {settings.host}") from error
    if not host.is_loopback and not (has_keys or settings.client_ca or settings.allow_unauthenticated):
        raise AffectError(
            f"--host {host} would let anyone who can reach it call the service; "
            "give --api-key-file or --client-ca, or --allow-unauthenticated if that is meant"
        )
    if not host.is_loopback and has_keys and not (settings.tls_cert or settings.allow_plaintext):
        raise AffectError(
            f"with --host {host}, keys would cross the network unencrypted; "
            "give --tls-cert and --tls-key, or --allow-plaintext if a proxy adds TLS"
        )
    return str(host)


def bind(
    settings: ListenSettings, host: str, interceptors: Sequence[grpc.aio.ServerInterceptor]
) -> tuple[grpc.aio.Server, str]:
    """A server that has not started, and its address."""
    ca, key, cert = settings.pems()
    options = [
        ("grpc.so_reuseport", 0),  # or a second server would silently share the port
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ]
    if settings.max_connection_age_s:  # calls under way go on for as long as they need
        options.append(("grpc.max_connection_age_ms", 1000 * settings.max_connection_age_s))
    server, name = grpc.aio.server(interceptors=interceptors, options=options), f"[{host}]" if ":" in host else host
    try:
        if key and cert:
            port = server.add_secure_port(
                f"{name}:{settings.port}", grpc.ssl_server_credentials([(key, cert)], ca, bool(ca))
            )
        else:
            port = server.add_insecure_port(f"{name}:{settings.port}")
    except RuntimeError as error:
        raise AffectError(f"cannot listen on {name}:{settings.port}; if it is in use, choose another --port") from error
    return server, f"{name}:{port}"
