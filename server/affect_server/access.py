"""How a client reaches the service: TLS, its key, and retries."""

import ssl
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import grpc

from affect_server.errors import AffectError
from affect_server.flags import flag

ADMIN_HEADER = "x-admin-token"
SERVICE_CONFIG = (resources.files("affect.v1") / "service_config.json").read_text()
Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Access:
    tls: bool = flag("use TLS, trusting the usual authorities", False)
    ca: Path | None = flag("use TLS, trusting the authority in this PEM file", None)
    client_cert: Path | None = flag("PEM certificate to show, for mutual TLS", None)
    client_key: Path | None = flag("its private key", None)
    api_key: str | None = field(
        default=None, repr=False, metadata=flag("best given as AFFECTSERVE_API_KEY, which ps does not show").metadata
    )
    allow_plaintext: bool = flag("send a secret beyond loopback without TLS, as when a proxy adds it", False)

    def channel(self, api: Any, server: str, retry: bool) -> Any:
        """`api` is `grpc` or `grpc.aio`."""
        options: list[tuple[str, Any]] = [("grpc.service_config", SERVICE_CONFIG)] if retry else []
        options.append(("grpc.lb_policy_name", "round_robin"))  # each call to the next address that the name has
        if is_loopback(server):  # gRPC would send even a loopback call to the proxy named in `https_proxy`
            options.append(("grpc.enable_http_proxy", 0))
        if not self._encrypted():
            return api.insecure_channel(server, options)
        return api.secure_channel(server, channel_credentials(self.ca, self.client_cert, self.client_key), options)

    def metadata(self, server: object, admin_token: str | None = None) -> Metadata:
        """`server` is HOST:PORT, or else a channel that the caller has secured."""
        secrets = {"authorization": self.api_key and f"Bearer {self.api_key}", ADMIN_HEADER: admin_token}
        pairs = tuple((name, value) for name, value in secrets.items() if value)
        exposed = isinstance(server, str) and not (is_loopback(server) or self._encrypted() or self.allow_plaintext)
        if pairs and exposed:
            raise AffectError(f"a secret would go to {server} unencrypted; give --tls, --ca or --allow-plaintext")
        if not all(value.isascii() and value.isprintable() for _, value in pairs):
            raise AffectError("a key or secret must be printable ASCII")
        return pairs

    def _encrypted(self) -> bool:
        return bool(self.tls or self.ca or self.client_cert or self.client_key)


def channel_credentials(ca: Path | None, cert: Path | None, key: Path | None) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(*read_pems(ca, cert, key))


def read_pems(ca: Path | None, cert: Path | None, key: Path | None) -> list[bytes | None]:
    """The authority, the key and the certificate, checked here because gRPC would not say what is wrong with them."""
    if bool(cert) != bool(key):
        raise AffectError("a certificate and its key must be given together")
    pems = [Path(path).read_bytes() if path else None for path in (ca, key, cert)]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca:
            context.load_verify_locations(ca)
    except ssl.SSLError as error:
        raise AffectError(f"{ca} is not a PEM file of certificates") from error
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise AffectError(f"{cert} and {key} are not a PEM certificate and its key, without a password") from error
    return pems


def is_loopback(server: str) -> bool:
    host = server.rpartition(":")[0]
    return host in ("localhost", "[::1]") or (host.startswith("127.") and host.replace(".", "").isdecimal())
