"""An application's own copy of some streams, kept as docs/python.md says."""

from collections import defaultdict

from consumer import Worker


def embedded(world, **options):
    return Worker(world.save(), **options)


class Copy:
    def __init__(self):
        self.records, self.halted, self.token, self.notices = defaultdict(dict), set(), None, []

    def apply(self, event):
        if event.action == "put":
            self.records[event.stream][event.record_id] = event.record.json
        elif event.action == "removal":
            self.records[event.stream].pop(event.record_id, None)
        elif event.action == "reset":
            self.records[event.stream].clear()
        elif event.action == "halted":
            self.halted.add(event.stream)
        elif event.action == "resumed":
            self.halted.remove(event.stream)
        if not event.record_id:
            self.notices.append((event.stream, event.action))
        self.token = event.token

    def catch_up(self, mirror, streams="*", **options):
        """Applies all that the mirror has, and returns those events."""
        events = list(mirror.follow(streams, after=self.token, timeout=0, **options))
        for event in events:
            self.apply(event)
        return events

    def equals(self, sources):
        return all(self.records[name] == source.visible() for name, source in sources.items())
