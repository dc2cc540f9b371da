"""The Kubernetes client, against a server that answers by a script."""

import json
import ssl
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address

import pytest
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mayfly.gang import api as api_module
from mayfly.gang.api import ApiException, KubernetesApi

SERVICE = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "gang", "namespace": "mayfly"}}


def write_old_certificates(folder):
    """An authority without key usage, and a certificate that does not name its key, as older clusters have."""
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "server")}
    extensions = {
        "ca": x509.BasicConstraints(True, None),
        "server": x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]),
    }
    span = [datetime.now(UTC) + timedelta(days=days) for days in (-1, 1)]
    for name, key in keys.items():
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", name))
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *span)
        certificate = builder.add_extension(extensions[name], False).sign(keys["ca"], hashes.SHA256())
        pem = serialization.Encoding.PEM
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem) + private * (name == "server"))


@contextmanager
def answering(folder, *answers):
    """Yields the API, whose kubeconfig has a new token each time, and the tokens that the server has seen."""
    answers, tokens, issued = list(answers), [], iter(range(1, 100))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            tokens.append(self.headers["Authorization"].removeprefix("Bearer "))
            status, message = answers.pop(0)
            body = json.dumps({"message": message}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    write_old_certificates(folder)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        cluster = {"server": f"https://127.0.0.1:{server.server_port}", "certificate-authority": str(folder / "ca.pem")}

        def kubeconfig():
            return {
                "current-context": "c",
                "clusters": [{"name": "c", "cluster": cluster}],
                "users": [{"name": "c", "user": {"token": f"token-{next(issued)}"}}],
                "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            }

        try:
            yield KubernetesApi(kubeconfig), tokens
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("first_answer", "tokens_sent"),
    [
        ((409, 'services "gang" already exists'), ["token-1"]),
        ((409, 'Operation cannot be fulfilled on resourcequotas "gke-resource-quotas"'), ["token-1", "token-1"]),
        ((403, 'services "gang" is forbidden: status unknown for quota: team'), ["token-1", "token-1"]),
        ((429, "Too many requests"), ["token-1", "token-1"]),
        ((401, "Unauthorized"), ["token-1", "token-2"]),
    ],
)
def test_a_create_is_repeated_until_the_object_exists(tmp_path, first_answer, tokens_sent):
    with answering(tmp_path, first_answer, (201, "")) as (api, tokens):
        api.create([SERVICE])

    assert tokens == tokens_sent


def test_a_refusal_is_raised_with_the_clusters_words(tmp_path):
    with answering(tmp_path, (403, "no services for you")) as (api, _), pytest.raises(ApiException, match="for you"):
        api.create([SERVICE])


def test_an_older_clusters_authority_passes_the_stricter_checks_of_newer_pythons(tmp_path, monkeypatch):
    def strict(*arguments, make=urllib3.util.create_urllib3_context, **options):
        context = make(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    for module in (urllib3.connection, api_module):
        monkeypatch.setattr(module, "create_urllib3_context", strict)

    with answering(tmp_path, (201, "")) as (api, tokens):
        api.request("POST", "/", SERVICE)

    assert tokens == ["token-1"]
