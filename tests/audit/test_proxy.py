"""An audit through a forward proxy that wants a password."""

import asyncio
import base64
import datetime
import ipaddress
import json
import ssl
import threading
from contextlib import contextmanager, suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness.partywall import run_audit
from harness.processes import free_port
from partywall import api
from tests.audit.hosted import KEYS, hosted

CREDENTIALS = "jane:hunter%2F2"
_BASIC = b"Basic " + base64.b64encode(b"jane:hunter/2")


@contextmanager
def forward_proxy(provider, tls=None):
    """Whatever is asked for, it leads to the provider. A tunnel's far end speaks `tls` for it."""
    heads = []

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        heads.append(head := await reader.readuntil(b"\r\n\r\n"))
        if _BASIC not in head:
            writer.write(b"HTTP/1.1 407 No\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
            await reader.read()
            writer.close()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", provider.port)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await writer.start_tls(tls)
        else:
            far_writer.write(head)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        server = runner.run(asyncio.start_server(serve, "127.0.0.1", 0))
        loop = runner.get_loop()
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            server.close()


def self_signed(file):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=provider")
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(certificate.public_bytes(pem) + secret)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(file)
    return context


def test_a_tunnel_shows_the_proxy_no_key_and_the_report_no_password(tmp_path):
    page = tmp_path / "report.html"
    tls = self_signed(tmp_path / "provider.pem")
    with hosted(context=256) as provider, forward_proxy(provider, tls) as (address, heads):
        # Nothing listens there, so only the proxy can lead to the provider.
        provider.base_url = f"https://127.0.0.1:{free_port()}/v1"
        flags = ["--yes", "--json", "--probes", "errors", "--report", page]
        flags += ["--proxy", f"http://{CREDENTIALS}@{address}/"]
        result = run_audit(provider, *flags, env={"SSL_CERT_FILE": str(tmp_path / "provider.pem")})
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["proxy"] == f"http://{address}"
    assert {head.split()[0] for head in heads} == {b"CONNECT"}
    assert [key for key in KEYS if key.encode() in b"".join(heads)] == []
    assert not any("proxy-authorization" in call.headers for call in provider.seen)
    shown = result.stdout + result.stderr + page.read_text()
    assert [word for word in ("jane", "hunter") if word in shown] == []


def test_plain_http_through_a_proxy_given_with_no_scheme():
    with hosted(context=256) as provider, forward_proxy(provider) as (address, _):
        nowhere = f"http://127.0.0.1:{free_port()}/v1"
        report = provider.audit(nowhere, probes=["errors"], proxy=f"{CREDENTIALS}@{address}")
    assert report["verdict"] == "no_leak_found"


@pytest.mark.parametrize(
    ("scheme", "proxy", "cause"),
    [
        ("http", "http://jane:hunter@{address}", "proxy wants credentials"),
        ("https", "http://jane:hunter@{address}", r"proxy refuses .*407"),
        ("http", "http://jane:hunter@127.0.0.1:{closed}", "proxy does not answer"),
        ("http", "socks5://jane:hunter@{address}", "must start with http"),
        ("http", "http://jane:12/hunter@{address}", "write / . # as"),
        ("http", "http://jane:hunter", "not a URL"),
        ("http", "http://jane:hunter\u20ac@{address}", "a character"),
        ("http", "", "name a host"),
    ],
)
def test_a_proxy_that_does_not_work_is_never_gone_around(scheme, proxy, cause):
    with hosted() as provider, forward_proxy(provider) as (address, _):
        url = provider.base_url.replace("http", scheme)
        with pytest.raises(api.SetupError, match=cause) as error:
            provider.audit(url, proxy=proxy.format(address=address, closed=free_port()))
    assert (provider.seen, "hunter" in str(error.value)) == ([], False)
