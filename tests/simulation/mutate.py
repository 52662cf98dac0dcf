"""python -m tests.simulation.mutate [WORD ...] breaks each rule in a copy of the code, and names what catches it."""

import compileall
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.simulation.mutations import MUTATIONS

ROOT = Path(__file__).parents[2]
SEEDS = ["tests.simulation", "--seeds", "240", "--processes", "1", "--failures", "1"]
PYTEST = ["pytest", "-q", "--tb=short", "--assert=plain", "-m", "", "-k", "not postgres"]
FAILURE = re.compile(r"^seed \d+: .{0,70}|(?<=^FAILED )\S+", re.MULTILINE)
AT_ONCE = 4  # a test that notices often waits for something that never comes


@functools.cache
def all_tests():
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    names = {path.relative_to(ROOT): re.findall(r"^def (test_\w+\()", path.read_text(), re.MULTILINE) for path in paths}
    return [f"{path}::{name}" for path in names for name in names[path]]


def tests_of(rule):
    part = MUTATIONS[rule][2]
    return [test.removesuffix("(") for test in all_tests() if part and part in test]


@functools.cache
def sources(root):
    return {path: path.read_text() for path in (root / "consumer").rglob("*.py") if "sandbox" not in path.parts}


def mutant(rule, root=ROOT):
    """Returns the path of the file that has the rule, and its text with the rule broken."""
    old, new, _ = MUTATIONS[rule]
    found = [(path, text) for path, text in sources(ROOT).items() for _ in range(text.count(old))]
    assert len(found) == 1, f"The source has this text {len(found)} times, and not once: {old}"
    [(path, text)] = found
    return root / path.relative_to(ROOT), text.replace(old, new)


def copy(source, folder):
    return Path(shutil.copytree(source, folder, ignore=shutil.ignore_patterns(".*")))


def run(folder, arguments, number):
    # A range of ports of its own, or a clash with another run would count as a catch.
    env = {"PYTEST_XDIST_WORKER": f"gw{number}"} | os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run([sys.executable, "-m", *arguments], cwd=folder, env=env, capture_output=True, text=True)


def catcher(unchanged, number, rule):
    """What first fails when the rule is broken, or None."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = copy(unchanged, Path(scratch, "copy"))
        path, text = mutant(rule, folder)
        path.write_text(text)
        for arguments in [[*PYTEST, "-x", *tests], SEEDS] if (tests := tests_of(rule)) else [SEEDS]:
            if found := FAILURE.search(run(folder, arguments, number).stdout):
                return found[0]
    return None


def main(words):
    rules = [rule for rule in MUTATIONS if not words or any(word in rule for word in words)]
    if not rules:
        return "No rule has any of those words."
    tests = sorted({test for rule in rules for test in tests_of(rule)})
    checks = [SEEDS, *([*PYTEST, *tests[first::AT_ONCE]] for first in range(min(AT_ONCE, len(tests))))]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(AT_ONCE) as pool:
        unchanged = copy(ROOT, Path(scratch, "unchanged"))
        compileall.compile_dir(unchanged, quiet=1)  # once, and not in each copy
        done = pool.map(functools.partial(run, unchanged), checks, range(len(checks)))
        if failures := [it.stdout + it.stderr for it in done if it.returncode]:
            return "".join(failures) + "The unchanged code fails, so a failure would prove nothing. Mend that first."
        print(f"The unchanged code passes the seeds and {len(tests)} tests.", flush=True)
        survivors, catchers = 0, pool.map(functools.partial(catcher, unchanged), range(len(rules)), rules)
        for rule, caught in zip(rules, catchers, strict=True):
            print(f"{rule}: {caught or 'NOTHING CAUGHT IT'}", flush=True)
            survivors += not caught
    print(f"{len(rules) - survivors} of {len(rules)} caught.")
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
