"""What replaces the sockets: requests go straight to a stand-in, and may be lost, repeated or refused."""

import math

from consumer.errors import Retryable
from consumer.net import Response
from tests.simulation.machine import WouldBlock

HOOK = "http://127.0.0.1:2/hook"


class Connection:
    def __init__(self, world, endpoint):
        self._world, self._url = world, endpoint.url
        self._connected_to = None  # the server's count of restarts when this connection was made
        self._reopened_at = -math.inf
        self._stream = None

    def send(self, request):
        world, chance = self._world, self._world.random.random
        if self._connected_to not in (None, world.restarts):
            self._reopened_at = world.loop.time()  # silently, as httpx does
        self._connected_to = -1 if world.closes_connections else world.restarts
        if self._url != HOOK and chance() < world.busy_share:
            return self._response(*world.busy_answer)
        fault = chance() / world.flakiness if world.faulty else math.inf
        if fault < 0.2:
            self._break("the request was lost")
        if fault < 0.4:
            return self._response(503, {"retry-after": "1"} if chance() < 0.3 else {}, b"{}")
        if fault < 0.41:
            return self._response(401 if "qilbee" in self._url else 429, {}, b"{}")
        reply = world.serve(self._url, request)
        if 0.5 < fault < 0.6 and not reply.stream:  # a proxy sends it again
            reply = world.serve(self._url, request)
        if 0.6 < fault < 0.9:
            self._break("the answer was lost")
        self._stream = reply.stream
        return self._response(reply.status, reply.headers, reply.body[:-5] if 0.9 < fault < 1 else reply.body)

    def receive(self):
        world = self._world
        data = self._stream.pull() if self._stream else None
        if data == b"":
            raise WouldBlock
        if data and world.faulty and world.random.random() < world.flakiness:
            self.abort()
            return data[: world.random.randrange(len(data))]
        return data or b""

    def abort(self):
        if self._stream:
            self._stream.close()
        self._stream = None

    close = abort

    def _break(self, why):
        self._connected_to = -1
        raise Retryable(why)

    def _response(self, status, headers, body):
        return Response(status, headers, body, self._reopened_at, self._world.loop.time(), self._world.latency)
