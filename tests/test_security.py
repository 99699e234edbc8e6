"""TLS, API keys and the admin secret."""

import contextlib

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from affect_loadtest.local import local_service
from affect_server.access import Access
from affect_server.cli import main
from affect_server.client import AdminClient, Client
from affect_server.errors import AffectError
from affect_server.repository import Repository
from affect_server.security import ListenSettings, checked_host, read_api_keys
from affect_server.serve import ServeSettings, serve
from checks import refusal, standalone_triton

KEY, OTHER_KEY = "first-key-of-the-tests", "second-key-of-the-tests"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority, stranger = tmp_path_factory.mktemp("pems"), trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for name, issuer in (("server", authority), ("client", authority), ("stranger", stranger)):
        issued = issuer.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / name)
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def tls_flags(pems):
    return "--flows=generate", f"--tls-cert={pems / 'server'}", f"--tls-key={pems / 'server.key'}"


def status(service, **access):
    with Client(service.address, 5, access=Access(**access), retry=False) as client:
        try:
            return client.generate("hi") and list(client.stream("hi")) and "OK"
        except grpc.RpcError as error:
            return error.code().name


def test_tls_with_api_keys(settled, pems, tmp_path, monkeypatch, capsys):
    (tmp_path / "keys").write_bytes(f"\ufeff# the bot\r\n{KEY} \r\n\r\n{OTHER_KEY}".encode())
    ca, (secret, _) = pems / "ca", Repository(settled).admin_secret()
    with local_service(settled, *tls_flags(pems), f"--api-key-file={tmp_path / 'keys'}") as service:
        assert [status(service, ca=ca, api_key=key) for key in (KEY, OTHER_KEY)] == ["OK"] * 2
        assert {status(service, ca=ca, api_key=key) for key in (None, KEY[:-1], "# the bot", secret)} == {
            "UNAUTHENTICATED"
        }
        assert status(service, api_key=KEY) == status(service, tls=True, api_key=KEY) == "UNAVAILABLE"
        with Access(ca=ca).channel(grpc, service.address, retry=False) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        admin = AdminClient(service.address, KEY, access=Access(ca=ca, api_key=KEY))
        with admin, pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            admin.list_models()
        monkeypatch.setenv("AFFECTSERVE_API_KEY", KEY)
        where = f"--server={service.address}", f"--ca={ca}"
        assert main(["generate", "hi", *where]) == main(["models", "list", *where, f"--repository={settled}"]) == 0


def test_mutual_tls(settled, pems):
    with local_service(settled, *tls_flags(pems), f"--client-ca={pems / 'ca'}") as service:
        for name, expected in (("client", "OK"), ("stranger", "UNAVAILABLE")):
            assert status(service, ca=pems / "ca", client_cert=pems / name, client_key=pems / f"{name}.key") == expected
        assert status(service, ca=pems / "ca") == "UNAVAILABLE"


def test_mutual_tls_toward_triton(settled, pems):
    tls = f"--tls-cert={pems / 'server'}", f"--tls-key={pems / 'server.key'}", f"--client-ca={pems / 'ca'}"
    flags = f"--triton-ca={pems / 'ca'}", f"--triton-cert={pems / 'client'}", f"--triton-key={pems / 'client.key'}"
    with (
        standalone_triton(settled, *tls) as (address, _),
        local_service(settled, "--flows=generate", f"--triton={address}", *flags) as service,
    ):
        assert status(service) == "OK"
        assert main(["health", f"--server={address}", f"--ca={pems / 'ca'}"]) == 1


def test_a_triton_of_its_own_is_not_opened_to_the_network_unasked(tmp_path, capsys):
    assert main(["triton", "--host=0.0.0.0", f"--repository={tmp_path}"]) == 1
    assert "--client-ca, or --allow-plaintext" in capsys.readouterr().err


def test_admin_calls_need_the_secret_even_on_an_open_loopback_port(service):
    for secret in ("", "guess"):
        with AdminClient(service.address, secret) as admin:
            for call in (admin.list_models, admin.roll_back, lambda admin=admin: admin.publish({"lm_a": 1})):
                with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                    call()


@pytest.mark.parametrize(
    ("settings", "has_keys", "cause"),
    [
        ({}, False, "--allow-unauthenticated"),
        ({"tls_cert": "a"}, False, "--allow-unauthenticated"),
        ({}, True, "--allow-plaintext"),
        ({"client_ca": "a"}, False, "--client-ca needs"),
        ({"allow_unauthenticated": True}, False, None),
        ({"allow_plaintext": True}, True, None),
        ({"tls_cert": "a"}, True, None),
        ({"tls_cert": "a", "client_ca": "a"}, False, None),
    ],
)
def test_listening_beyond_loopback_must_be_safe_or_asked_for(settings, has_keys, cause):
    with pytest.raises(AffectError, match=cause) if cause else contextlib.nullcontext():
        assert checked_host(ListenSettings(host="0.0.0.0", **settings), has_keys) == "0.0.0.0"


@pytest.mark.parametrize(
    ("text", "cause"), [("", "no API key"), ("# none\n", "no API key"), (f"{KEY}\nshort", "entry 2")]
)
def test_a_bad_key_file_never_opens_the_door(tmp_path, text, cause):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(AffectError, match=cause) as raised:
        read_api_keys(tmp_path / "keys")
    assert KEY not in str(raised.value)


def test_bad_certificates_are_named(settled, pems):
    assert "not a PEM certificate and its key" in refusal(settled, *tls_flags(pems), f"--tls-key={pems / 'client.key'}")
    with pytest.raises(AffectError, match="not a PEM file"):
        Client(access=Access(ca=pems / "client.key"))


def test_secrets_stay_off_an_open_network():
    for server in ("service.invalid:1", "127.0.0.1.invalid:1"):
        with pytest.raises(AffectError, match="unencrypted"):
            Access(api_key=KEY).metadata(server)
    with pytest.raises(AffectError, match="--triton-ca"):
        serve(ServeSettings(triton="triton.invalid:1"))
    assert KEY not in repr(Access(api_key=KEY))
