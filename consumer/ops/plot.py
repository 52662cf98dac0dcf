"""A stream's recent backlog as a small line."""

from itertools import groupby

from consumer.ops.markup import Html, tag
from consumer.ops.samples import BACKLOGS_KEPT, Backlogs

STEP, HEIGHT = 2, 18
WIDTH = STEP * BACKLOGS_KEPT
SCALE_MIN = 10  # or a backlog of one would look like a peak


def plot(backlogs: Backlogs) -> Html:
    peak = max((backlog for backlog in backlogs if backlog is not None), default=None)
    if peak is None:
        return Html()
    said = f"Peak: {peak:,}"
    line = tag("path", d=outline(backlogs, max(peak, SCALE_MIN)))
    return tag("svg", tag("title", said), line, viewBox=f"-1 -1 {WIDTH + 2} {HEIGHT + 2}", role="img")


def outline(backlogs: Backlogs, scale: int) -> str:
    """An SVG path that ends at the right edge, and is broken where the backlog was unknown."""
    heights = (None if backlog is None else HEIGHT - round(HEIGHT * backlog / scale) for backlog in backlogs)
    x, pen, strokes = WIDTH - STEP * (len(backlogs) - 1), "M", []
    for y, run in groupby(heights):
        length = STEP * len(list(run))
        if y is not None:
            strokes.append(f"{pen}{x} {y}h{length - STEP}")
        x, pen = x + length, "M" if y is None else "L"
    return "".join(strokes)
