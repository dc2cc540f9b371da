"""A threaded web server on 127.0.0.1 that leaves no thread behind."""

import socket
import threading
from contextlib import suppress
from weakref import WeakSet

from werkzeug.serving import WSGIRequestHandler, make_server


class _QuietHandler(WSGIRequestHandler):
    timeout = 30

    def log(self, *_):
        pass

    def setup(self):
        super().setup()
        self.server.lines.add(self.connection)


class LoopbackServer:
    def __init__(self, app, tls=None):
        self._server = make_server("127.0.0.1", 0, app, True, request_handler=_QuietHandler, ssl_context=tls)
        self._server.lines = WeakSet()
        self._server.daemon_threads = False  # so that closing joins them
        if tls:  # else one client that stalls in its handshake would block the thread that accepts
            self._server.socket.do_handshake_on_connect = False
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.05,), name="stand-in cloud")
        self._thread.start()

    def stop(self):
        closing = threading.Thread(target=self._server.shutdown)
        closing.start()
        while self._thread.is_alive():
            for line in list(self._server.lines):  # a client may keep one open that it has no request for
                with suppress(OSError):
                    socket.socket.shutdown(line, socket.SHUT_RD)
            self._thread.join(0.05)
        closing.join()
