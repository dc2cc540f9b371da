"""A cloud's API endpoint: it wants a bearer token on every request, and passes the rest on as the administrator."""

import asyncio
import json
import ssl
import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from tests.standins.kubernetes.api import admin_tls, server_of
from tests.standins.kubernetes.wire import Head, body_of, copy, everything_from

_STATUS = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure"}
_REFUSAL = json.dumps(_STATUS | {"message": "Unauthorized", "reason": "Unauthorized", "code": 401}).encode()
_UNAUTHORIZED = (
    b"HTTP/1.1 401 Unauthorized\r\nCache-Control: no-cache, private\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n%s" % (len(_REFUSAL), _REFUSAL)
)
_HUNG_UP = (OSError, EOFError)


class Front:
    def __init__(self, spec, accepts_token, requests):
        self._accepts_token = accepts_token
        self._requests = requests
        self._port, self._admin_tls = server_of(spec).port, admin_tls(spec)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(spec.path("pki", "apiserver.crt"), spec.path("pki", "apiserver.key"))
        self._one_at_a_time = asyncio.Lock()
        self._stopping = asyncio.Event()

    @contextmanager
    def serving(self):
        listening = Future()
        thread = threading.Thread(target=asyncio.run, args=[self._serve(listening)], name="front", daemon=True)
        thread.start()
        loop, port = listening.result(timeout=60)
        try:
            yield f"127.0.0.1:{port}"
        finally:
            loop.call_soon_threadsafe(self._stopping.set)
            thread.join()

    async def _serve(self, listening):
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0, ssl=self._tls)
        listening.set_result((asyncio.get_running_loop(), server.sockets[0].getsockname()[1]))
        await self._stopping.wait()
        server.close()  # asyncio.run then cancels the open connections

    async def _connect(self, from_client, to_client):
        writers, directions = [to_client], []
        try:
            with suppress(*_HUNG_UP, asyncio.CancelledError):
                async with self._one_at_a_time:  # the cluster's forwarded port has a backlog of one
                    from_api, to_api = await asyncio.open_connection("127.0.0.1", self._port, ssl=self._admin_tls)
                writers.append(to_api)
                unanswered, upgraded = asyncio.Queue(), asyncio.Event()
                directions += [
                    asyncio.create_task(self._pass_requests(from_client, to_client, to_api, unanswered, upgraded)),
                    asyncio.create_task(self._pass_replies(from_api, to_client, unanswered, upgraded)),
                ]
                await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
                for direction in directions:
                    direction.cancel()
                for writer in writers:
                    writer.close()
                await asyncio.gather(*(writer.wait_closed() for writer in writers), return_exceptions=True)
        finally:
            for writer in writers:
                writer.transport.abort()

    async def _pass_requests(self, from_client, to_client, to_api, unanswered, upgraded):
        with suppress(*_HUNG_UP):
            while True:
                request = await Head.read(from_client)
                scheme, _, token = request.pop("authorization").partition(" ")
                if scheme.lower() != "bearer" or not self._accepts_token(token):
                    async for _ in body_of(request, from_client):
                        pass
                    self._record(request, 401)
                    to_client.write(_UNAUTHORIZED)
                    continue
                unanswered.put_nowait(request)
                to_api.write(bytes(request))
                await copy(body_of(request, from_client), to_api)
                if request.get("upgrade"):
                    await unanswered.join()  # after a refused upgrade, more requests may follow
                    if upgraded.is_set():
                        return await copy(everything_from(from_client), to_api)

    async def _pass_replies(self, from_api, to_client, unanswered, upgraded):
        with suppress(*_HUNG_UP):
            while True:
                reply = await Head.read(from_api)
                status = int(reply.words[1])
                if status == 100:
                    to_client.write(bytes(reply))
                    continue
                request = await unanswered.get()
                self._record(request, status)
                to_client.write(bytes(reply))
                if status == 101:
                    upgraded.set()
                unanswered.task_done()
                if upgraded.is_set():
                    return await copy(everything_from(from_api), to_client)
                if request.words[0] != "HEAD":
                    await copy(body_of(reply, from_api), to_client)

    def _record(self, request, status):
        method, target, _ = request.words
        self._requests.append((method, target.partition("?")[0], status))
