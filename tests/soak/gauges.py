"""What a soak measures, and what counts as flat."""

import os
from pathlib import Path
from statistics import median

# How far each may rise from the second quarter of a run to the last. The first is for warming up.
ALLOWED = {"memory MB": 5, "descriptors": 6, "threads": 4, "database MB": 1.5, "WAL MB": 8}
WAL_CYCLE_MB = 32  # it fills to this and starts again, so only growth past it counts
KEPT_ROW_BYTES = 450  # what the manual says that a kept row takes once its text is erased
LASTING_BYTES = f"""SELECT total(pgsize) + {KEPT_ROW_BYTES} * (SELECT count(*) FROM witness_displaced) FROM dbstat
    WHERE name IN (SELECT name FROM sqlite_master WHERE tbl_name = 'witness_marks')"""


def sample(pid, database, lasting_bytes):
    """Marks of removals and the remains of kept rows are left out, since they stay until their stream is dropped."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {
        "memory MB": int(status["VmRSS"].split()[0]) / 1024,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": int(status["Threads"]),
        "database MB": (os.path.getsize(database) - lasting_bytes) / 2**20,
        "WAL MB": os.path.getsize(f"{database}-wal") / 2**20,
    }


def report(samples):
    """Returns a table of each quarter's median, and the gauges that grew."""
    size = len(samples) // 4
    lines, growing = [f"{'median, by quarter':20}" + "".join(f"{number:>8}" for number in range(1, 5))], []
    for gauge, allowed in ALLOWED.items():
        quarters = [median(it[gauge] for it in samples[start * size :][:size]) for start in range(4)]
        lines.append(f"{gauge:20}" + "".join(f"{value:8.1f}" for value in quarters))
        if quarters[3] > max(quarters[1], WAL_CYCLE_MB if gauge == "WAL MB" else 0) + allowed:
            growing.append(gauge)
    return lines, growing
