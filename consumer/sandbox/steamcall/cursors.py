"""Signed cursors, each good for one project, one purpose and one restore generation."""

from hashlib import blake2s

from .errors import recovery_required, refusal

EVENTS, REFRESHES = "ev", "rf"


class Cursors:
    def __init__(self, secret: bytes) -> None:
        self.generation = 1
        self._secret = secret

    def issue(self, purpose: str, position: object, bound_to: str = "") -> str:
        text = f"{purpose}.g{self.generation}.{position}"
        return f"{text}.{self._signature(text, bound_to)}"

    def read(self, cursor: str, purpose: str, bound_to: str = "") -> str:
        """The position that a cursor was issued for."""
        text, _, signature = cursor.rpartition(".")
        if signature != self._signature(text, bound_to) or not text.startswith(f"{purpose}."):
            raise refusal("invalid_cursor", "This cursor was not issued for this request.")
        _, generation, position = text.split(".")
        if generation != f"g{self.generation}":
            raise recovery_required("restore")
        return position

    def _signature(self, text: str, bound_to: str) -> str:
        # The "+" fails a client that forgets to percent-encode a cursor in a query.
        return "+" + blake2s(f"{text} {bound_to}".encode(), key=self._secret, digest_size=8).hexdigest()
