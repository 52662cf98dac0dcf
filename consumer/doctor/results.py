"""The results of the checks on one stream, or on the set-up as a whole."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from consumer.errors import Blocked, ConsumerError, Halt, Retryable
from consumer.reasons import explain


class Check(NamedTuple):
    stream: str | None
    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    message: str  # for a warning or a failure, it ends with the fix


class Results:
    def __init__(self, stream: str | None = None) -> None:
        self.stream, self.checks = stream, list[Check]()

    @property
    def failed(self) -> bool:
        return any(check.result == "failed" for check in self.checks)

    def passed(self, check: str, message: str) -> None:
        self.checks.append(Check(self.stream, check, "ok", message))

    def warn(self, check: str, message: str) -> None:
        self.checks.append(Check(self.stream, check, "warning", message))

    def fail(self, check: str, message: str) -> None:
        self.checks.append(Check(self.stream, check, "failed", message))

    def skip(self, check: str, message: str) -> None:
        self.checks.append(Check(self.stream, check, "skipped", message))

    @contextlib.contextmanager
    def checking(self, check: str) -> Iterator[None]:
        """A error inside is this check's failure, and the others go on."""
        try:
            yield
        except (Halt, Blocked) as stop:
            said = explain(self.stream or "", stop.reason, stop.message)
            self.fail(check, said.replace(", and check it with `consumer doctor`", ""))
        except Retryable as error:
            self.fail(check, f"{error.message} Check its URL, the way there, and that it is running.")
        except ConsumerError as error:
            self.fail(check, " ".join(error.message.split()))
