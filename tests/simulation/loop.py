"""An event loop whose clock jumps: where it would wait, time passes at once."""

import asyncio
import contextvars
import heapq
import itertools


class Call:
    """Takes the place of asyncio's handles, whose checks and comparisons cost a tenth of a seed's time."""

    __slots__ = ("arguments", "callback", "context")

    def cancel(self):
        self.callback = self.arguments = None


class Loop(asyncio.BaseEventLoop):
    """Calls run in the order of asyncio's own loop: those that are ready, then the timers that are due."""

    def __init__(self):
        super().__init__()
        self._now, self._timers, self._order = 0.0, [], itertools.count()

    def time(self):
        return self._now

    def call_soon(self, callback, *arguments, context=None):
        call = Call()
        call.callback, call.arguments, call.context = callback, arguments, context or contextvars.copy_context()
        self._ready.append(call)
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self._now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        call = Call()
        call.callback, call.arguments, call.context = callback, arguments, context or contextvars.copy_context()
        heapq.heappush(self._timers, (when, next(self._order), call))
        return call

    def _run_once(self):
        ready, timers = self._ready, self._timers
        while True:
            while timers and (timers[0][0] <= self._now or not (ready or self._stopping)):
                when, _, call = heapq.heappop(timers)
                if call.callback:
                    self._now = max(self._now, when)
                    ready.append(call)
            assert ready or self._stopping, "deadlock: every coroutine waits, and no timer is set"
            for _ in range(len(ready)):
                call = ready.popleft()
                if call.callback:
                    call.context.run(call.callback, *call.arguments)
            if self._stopping:
                return
