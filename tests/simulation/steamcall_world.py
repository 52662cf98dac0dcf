"""SteamCall's part of the story: refreshes, repeated events, closed streams, retention and restores."""

import json

from consumer.sandbox import SteamCall
from tests.simulation.world import World


class SteamCallWorld(World):
    DRIFTS = frozenset({"restore", "retention"})

    def __init__(self, seed, trace=None):
        super().__init__(seed, trace)
        self.steamcall = SteamCall(self.server_time, seed)
        self._backups, self._unfinished = [self.steamcall.backup()], []
        self.finish()
        stream = {
            "source": "steamcall",
            "url": "http://127.0.0.1:1/steamcall",
            "project_id": self.steamcall.project_id,
            "follow": self.random.choice(["sse", "sse", "replay"]),
        }
        self.configure(self.steamcall.key, stream)

    def serve(self, url, request):
        assert request.method == "GET", "only GET may ever be sent"
        headers = {name.lower(): value for name, value in request.headers.items()}
        reply = self.steamcall.handle(request.method, request.target, headers, b"")
        self.note(f"{request.route} {reply.status} {len(reply.body)}")
        return reply

    def events(self):
        return [
            *super().events(),
            (self.finish, 12),
            (self.begin, 6),
            (self.repeat_event, 2),
            (self.close_streams, 2),
            (self.back_up, 2),
            (self.restore, 2),
            (self.expire_events, 1),
        ]

    def finish(self):
        if self._unfinished and self.random.random() < 0.6:
            self.steamcall.finish(self._unfinished.pop(0))
        else:
            self.steamcall.write(self.random.choice([1, 1, 5, 60]))

    def begin(self):
        self._unfinished.append(self.steamcall.begin())

    def repeat_event(self):
        if events := self.steamcall.history.events:
            self.steamcall.emit(self.random.choice(events))

    def close_streams(self):
        self.steamcall.close_streams("drain", self.random.choice([0, 500]))

    def back_up(self):
        self._backups.append(self.steamcall.backup())

    def restore(self):
        self.happened.add("restore")
        del self._backups[self.random.randrange(len(self._backups)) + 1 :]
        self.steamcall.restore(self._backups[-1])
        self._unfinished = [key for key, it in self.steamcall.refreshes().items() if it["outcome"] is None]

    def expire_events(self):
        self.happened.add("retention")
        self.steamcall.expire_events()

    def seconds_to_last_expiry(self):
        return 0

    def event_ids_since(self, witness):
        """Without repeats of those that the mirror had applied by then with no handler: it got them as a backfill."""
        cursors = [self.steamcall.cursor(position) for position in range(self.steamcall.tip + 1)]
        position = max(number for number, cursor in enumerate(cursors) if json.dumps(cursor)[1:-1] in witness)
        ids = [event.id for event in self.steamcall.history.events]
        unhandled = {event_id for (event_id,) in self.disk.rows("SELECT event_id FROM oracle_unhandled")}
        return set(ids[position:]) - unhandled.intersection(ids[:position])

    def in_step(self):
        return not self.describe()

    def describe(self):
        """Nothing is removed for being absent, so the mirror may hold more than the source."""
        progress = self.oracle.progress()
        if not (progress.loaded and json.dumps(self.steamcall.cursor())[1:-1] in progress.witness):
            return f"not at the tip: {self.oracle.row()}"
        ours = {key: json.loads(text) for key, text in self.oracle.stored().items()}
        for key, theirs in self.steamcall.refreshes().items():
            if theirs["outcome"] and ours.get(key, {}).get("outcome") != theirs["outcome"]:
                return f"the mirror has {ours.get(key)} for {theirs}"
        return ""
