"""python -m tests.simulation [--seeds N] [--first N] [--processes N], or --replay SEED to watch one."""

import argparse
import asyncio
import gc
import logging
import multiprocessing
import sys
import time
import traceback
from collections import Counter

from tests.simulation.seeds import world_of

PROGRESS_SECONDS = 30


def attempt(seed):
    world = world_of(seed)
    try:
        world.run()
    except (Exception, asyncio.CancelledError) as error:
        return seed, world.oracle.halts, "".join(traceback.format_exception_only(error))[:600]
    return seed, world.oracle.halts, None


def spare_the_collector():
    gc.freeze()
    gc.set_threshold(50_000)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seeds", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--replay", type=int)
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    parser.add_argument("--failures", type=int, default=8, help="stop after this many")
    options = parser.parse_args()
    if options.replay is not None:
        logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="           log: %(message)s")
        print(world_of(options.replay, print).run())
        return 0
    started, halts, passed, failed = time.monotonic(), Counter(), 0, 0
    report_at = started + PROGRESS_SECONDS
    with multiprocessing.Pool(options.processes, spare_the_collector) as pool:
        for seed, reasons, failure in pool.imap(attempt, range(options.first, options.first + options.seeds), 10):
            halts.update(map(str, reasons))
            passed, failed = passed + (not failure), failed + bool(failure)
            if failure:
                print(f"seed {seed}: {failure}", flush=True)
            if (now := time.monotonic()) >= report_at:
                report_at, left = now + PROGRESS_SECONDS, (now - started) * (options.seeds / (passed + failed) - 1)
                print(f"Through seed {seed}: {passed} passed, {failed} failed, {left / 60:.0f} min to go", flush=True)
            if failed == options.failures:
                break
    print(f"Halts, each with its cause: {dict(halts.most_common())}. Took {time.monotonic() - started:.0f} s.")
    print(f"{passed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
