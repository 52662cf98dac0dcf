"""The story. Each figure in it is read from the run, and each claim is checked before it is made."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Protocol

from consumer.demo.stage import STREAM, Stage, staged
from consumer.errors import ConsumerError, Halt
from consumer.reasons import State

REFUND = "Refund approved for order POL-358"
WRITES_SINCE = 400


class Narrator(Protocol):
    def chapter(self, title: str) -> None: ...
    def tell(self, text: str) -> None: ...
    def prove(self, text: str) -> None: ...
    def show(self, command: str, output: str) -> None: ...


class Story:
    def __init__(self, stage: Stage, narrator: Narrator) -> None:
        self._stage, self._source, self._say = stage, stage.source, narrator
        self._before_restore: Counter[str] = Counter()

    def load(self) -> None:
        self._say.chapter("A worker mirrors a source")
        self._say.tell(
            f"A stand-in QilbeeDB at {self._stage.server.url} holds {len(self._source.visible()):,} records."
        )
        self._say.tell(f"Started `consumer run` as process {self._stage.start_worker()}.")
        self._in_step("Loaded")

    def kill(self) -> None:
        stage, before = self._stage, self._stage.checkpoint()
        self._say.chapter("It is killed in mid-flight")
        stage.server.latency = 0.02  # a network, so that catching up takes long enough to interrupt
        with stage.qilbee.lock:
            written = self._source.write(6000, "mixed")
        stage.until(lambda: stage.checkpoint() != before, "follow")
        stage.kill_worker()
        stage.server.latency = 0
        self._say.tell(f"{len(written):,} changes arrived. kill -9 left {stage.differing():,} records out of step.")
        self._say.tell(f"Started it again as process {stage.start_worker()}.")
        self._in_step("Nothing lost")

    def restore(self) -> None:
        stage, source = self._stage, self._source
        self._say.chapter("The source is restored from a backup")
        backup, backed_up = stage.qilbee.backup(), source.tip
        source.create(REFUND, tags=["billing"])
        for _ in range(3):
            source.write(100, "mixed")
            stage.until_in_step()
        self._before_restore = contents(source.visible())
        self._say.tell(f"A backup is taken at position {backed_up:,}. The worker follows on to {source.tip:,}.")
        with stage.qilbee.lock:
            stage.qilbee.restore(backup)
            source.write(WRITES_SINCE, "creates")
        stage.server.drop_connections()
        self._say.tell(f"The server goes back to the backup, and new writes take it to {source.tip:,}.")
        stage.until(lambda: stage.state() == State.HALTED, "halt")
        found = stage.report("diagnose", STREAM, code=Halt.exit_code)
        self._say.tell(
            f"Its checkpoint looks healthy: {found['checkpoint_status']}, {found['pending_positions']:,} pending. "
            f"Yet {stage.differing():,} records now differ."
        )
        self._say.prove(f"The worker's own witness knows better. It has halted: {found['reason']}.")

    def diagnose(self) -> None:
        self._say.chapter("The operator looks")
        self._type("diagnose", STREAM, code=Halt.exit_code)
        self._type("reconcile", STREAM)

    def repair(self) -> None:
        self._say.chapter("One command repairs it, and another proves it")
        self._type("reconcile", STREAM, "--apply", "--evidence", "INC-1234")
        self._type("verify", STREAM)

    def export(self) -> None:
        self._say.chapter("What the restore took away is still here")
        self._type("history", STREAM, "--export", "lost.jsonl")
        rows = map(json.loads, (self._stage.folder / "lost.jsonl").read_text(encoding="utf-8").splitlines())
        texts = {row["record"]["payload"]["content"]["primary"]: row["record_id"] for row in rows if row["record"]}
        if REFUND not in texts:
            raise ConsumerError("The export lacks a write that the restore took away.")
        self._say.prove(f'Among them, "{REFUND}", which the server has lost.')

    def put_back(self) -> None:
        self._say.chapter("One more command gives it back to the server")
        lost = sum(self._stage.report("history", STREAM)["causes"].values())
        self._type("put-back", STREAM, "--apply", "--key-file", "writer.key")
        self._in_step("In step")
        now = contents(self._source.visible())
        if not (self._before_restore <= now and now.total() == self._before_restore.total() + WRITES_SINCE):
            raise ConsumerError("The server does not hold exactly what it had before the restore, and what came since.")
        self._say.prove(f"All {lost:,} lost writes are back, and the {WRITES_SINCE} made since are untouched.")

    def _in_step(self, verdict: str) -> None:
        self._stage.until_in_step()
        records, position = len(self._stage.mirror()), self._stage.checkpoint()
        self._say.prove(f"{verdict}: all {records:,} records equal the server's, at position {position:,}.")

    def _type(self, *words: str, code: int = 0) -> None:
        self._say.show(" ".join(["consumer", *words]), self._stage.command(*words, code=code))


def contents(records: Mapping[str, str]) -> Counter[str]:
    """Ids aside, since a record that is created again gets a new one."""
    return Counter(json.dumps(json.loads(text)["payload"] | {"metadata": None}) for text in records.values())


def play(narrator: Narrator) -> None:
    with staged(records=2000) as stage:
        story = Story(stage, narrator)
        for part in (story.load, story.kill, story.restore, story.diagnose, story.repair, story.export, story.put_back):
            part()
