"""A proxy before an emulator, which never refuses anything by itself."""

import copy
import http.client
from contextlib import closing, contextmanager
from urllib.parse import unquote

from werkzeug import Request, Response

from tests.standins.emulators.stores import LOOPBACK
from tests.standins.loopback import LoopbackServer


@contextmanager
def front_of(store, intercept):
    """Yields a connection through it. `intercept(method, url)` sees each request first, and may return a status."""

    @Request.application
    def answer(request):
        url, body = request.environ["RAW_URI"], request.get_data()
        if status := intercept(request.method, unquote(url)):
            return Response(status=status)
        headers = {name: value for name, value in request.headers if name != "Transfer-Encoding"}
        with closing(http.client.HTTPConnection(LOOPBACK, store.port)) as behind:
            behind.request(request.method, url, body or None, headers)
            reply = behind.getresponse()
            headers = [each for each in reply.getheaders() if each[0].lower() not in {"transfer-encoding", "date"}]
            return Response([reply.read()], reply.status, headers)

    server, moved = LoopbackServer(answer), copy.copy(store)
    moved.port = int(server.url.rpartition(":")[2])
    try:
        yield moved.connection
    finally:
        server.stop()
