"""The fuzzers, with fresh seeds, for as long as they are told: ``python -m tests.fuzz MINUTES [PYTEST ARGUMENTS]``.

Each round prints its seed. ``ZARROPS_FRESH_SEEDS=1 pytest --hypothesis-seed SEED TEST`` repeats it.
"""

import os
import random
import secrets
import subprocess
import sys
import time

import pytest

_EXAMPLES = "60"


def main(minutes, *arguments):
    """Stop after a round with a failure, or within one test of the time being up."""
    end = time.time() + 60 * float(minutes)
    environment = {"ZARROPS_EXAMPLES": _EXAMPLES, **os.environ, "ZARROPS_FRESH_SEEDS": "1"}
    while time.time() < end:
        seed = secrets.randbits(32)
        print(f"seed {seed}, {environment['ZARROPS_EXAMPLES']} examples", flush=True)
        options = [
            "-q",
            "-n2",
            "-rfE",
            "-m",
            "hypothesis and not slow and not gpu",
            "-p",
            "tests.fuzz",
        ]
        command = [
            sys.executable,
            "-m",
            "pytest",
            *options,
            f"--hypothesis-seed={seed}",
            *arguments,
        ]
        timing = {"ZARROPS_FUZZ_END": str(end), "ZARROPS_FUZZ_SEED": str(seed)}
        if status := subprocess.run(command, env=environment | timing).returncode:
            return status
    return 0


def pytest_collection_modifyitems(items):
    """In another order each round, so that short runs do not all try the same few."""
    random.Random(os.environ["ZARROPS_FUZZ_SEED"]).shuffle(items)


def pytest_runtest_setup(item):
    if time.time() > float(os.environ["ZARROPS_FUZZ_END"]):
        pytest.skip("the time is up")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
