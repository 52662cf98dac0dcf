"""What a sandbox serves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..qilbee.workload import Mix

Source = Literal["qilbeedb", "steamcall"]


@dataclass(frozen=True)
class Options:
    directory: Path
    port: int = 0  # a second source takes the next one; 0 picks free ones
    records: int = 0  # events written to each stream before the start
    mix: Mix = "all"
    rate: float = 0.0
    latency_ms: float = 0.0
    seed: int = 0
    streams: int = 1
    source: Source | Literal["both"] = "qilbeedb"
    ops_listen: str = "127.0.0.1:9464"

    @property
    def sources(self) -> tuple[Source, ...]:
        return ("qilbeedb", "steamcall") if self.source == "both" else (self.source,)

    @property
    def agents(self) -> dict[str, str]:
        """The agent of each QilbeeDB stream, by the stream's name."""
        suffixes = ["", *(f"-{number}" for number in range(2, self.streams + 1))]
        return {f"search-cache{suffix}": f"clerk{suffix}" for suffix in suffixes}
