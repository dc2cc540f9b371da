"""A proxy before an emulator, which never refuses anything by itself."""

import base64
import copy
import hashlib
import http.client
from contextlib import closing, contextmanager
from urllib.parse import unquote, urlencode

from werkzeug import Request, Response

from tests.standins.emulators.stores import LOOPBACK, account_signature
from tests.standins.loopback import LoopbackServer


@contextmanager
def front_of(store, intercept, tls=None, accepts_token=None, alter=lambda body: body):
    """
    Yields a connection through it. `intercept(method, url)` sees each request first, and may return a status.
    With `accepts_token`, a bearer token can stand for Azurite's key. `alter` changes a body on its way.
    """

    @Request.application
    def answer(request):
        url, body = request.environ["RAW_URI"], alter(request.get_data())
        if status := intercept(request.method, unquote(url)):
            return Response(status=status, headers={"ETag": '"0"'})
        if store.url.startswith("s3:") and _differs_from_its_md5(body, request.headers.get("Content-MD5")):
            return Response("<Error><Code>BadDigest</Code></Error>", 400)  # as S3 does, and moto does not
        headers = {name: value for name, value in request.headers if name != "Transfer-Encoding"}
        if accepts_token and headers.get("Authorization", "").startswith("Bearer "):
            if not accepts_token(headers.pop("Authorization").removeprefix("Bearer ")):
                return Response(status=403)
            url += ("&" if "?" in url else "?") + urlencode(account_signature())
        with closing(http.client.HTTPConnection(LOOPBACK, store.port)) as behind:
            behind.request(request.method, url, body or None, headers)
            reply = behind.getresponse()
            headers = [each for each in reply.getheaders() if each[0].lower() not in {"transfer-encoding", "date"}]
            return Response([reply.read()], reply.status, headers)

    server, moved = LoopbackServer(answer, tls), copy.copy(store)
    moved.port = int(server.url.rpartition(":")[2])
    try:
        yield moved.connection
    finally:
        server.stop()


def _differs_from_its_md5(body, md5):
    return md5 and base64.b64decode(md5) != hashlib.md5(body).digest()
