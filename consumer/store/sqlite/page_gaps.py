"""Zeroes the unused middle of SQLite's pages.

When SQLite rearranges a page it leaves old copies of rows there, which `secure_delete` never reaches: about one
deleted record in a thousand stayed readable. No statement short of VACUUM clears them, so we write the file ourselves.
See https://sqlite.org/fileformat2.html#b_tree_pages
"""

import os
import struct

LEAVES = (0x0A, 0x0D)
PAGES_MAX = min(LEAVES) << 24  # other kinds of page start with a page number, which up to here looks like no leaf
LEAF_HEADER = struct.Struct(">BxxHHx")  # its kind, how many cells it has, and where their content starts


def zero_gaps(file: int, page_bytes: int, pages: range) -> None:
    """The caller holds the write lock and the WAL is empty, so nothing else writes the file. No reader uses a gap."""
    if os.fstat(file).st_size >= PAGES_MAX * page_bytes:
        return
    zeroes, wrote = bytes(page_bytes), False
    for first in pages[::128]:
        data = os.pread(file, min(128, pages.stop - first) * page_bytes, first * page_bytes)
        for at in range(0, len(data) - page_bytes + 1, page_bytes):
            kind, cells, end = LEAF_HEADER.unpack_from(data, at)
            start = LEAF_HEADER.size + 2 * cells
            if kind in LEAVES and start < end <= page_bytes and not data.startswith(zeroes[start:end], at + start):
                os.pwrite(file, zeroes[start:end], first * page_bytes + at + start)
                wrote = True
    if wrote:
        os.fsync(file)
