"""What the rest of the program may know about a kind of source."""

from typing import Generic, TypeVar

from consumer.ports import View

S = TypeVar("S")


class Descriptor(Generic[S]):
    view: View
    complete_listing = False  # whether a record that a scan does not list is gone
