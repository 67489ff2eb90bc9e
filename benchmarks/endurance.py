"""Prints a run's private memory every minute: `python benchmarks/endurance.py RUN_FLAGS`."""

import sys
import time
from contextlib import suppress

import psutil

_SECONDS_BETWEEN_LINES = 60


def main(flags: list[str]) -> int:
    program, start = psutil.Popen([sys.executable, "-m", "rgat_bench", *flags]), time.monotonic()
    while True:
        with suppress(psutil.TimeoutExpired):
            return program.wait(_SECONDS_BETWEEN_LINES)
        memories = [child.memory_info() for child in program.children(recursive=True)]
        private = sum(memory.rss - memory.shared for memory in memories)
        print(f"{time.monotonic() - start:.0f} s: {private / 1e6:,.0f} MB", flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
