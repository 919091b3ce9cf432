"""Run `hf-tse evaluate` with the given arguments, and print its memory use periodically. Linux only."""

import re
import sys
import time
from pathlib import Path
from threading import Event, Thread

from hf_tse.cli import main as run_command

REPORT_INTERVAL_SECONDS = 30


def read_megabytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def print_usage() -> None:
    print(
        f"{time.process_time():.0f} CPU seconds: {read_megabytes('VmRSS')} MB resident, "
        f"{read_megabytes('RssFile')} MB of it mapped files, peak {read_megabytes('VmHWM')} MB",
        file=sys.stderr,
    )


def report_periodically(finished: Event) -> None:
    while not finished.wait(REPORT_INTERVAL_SECONDS):
        print_usage()


def main() -> int:
    finished = Event()
    Thread(target=report_periodically, args=(finished,), daemon=True).start()
    try:
        return run_command(["evaluate", *sys.argv[1:]])
    finally:
        finished.set()
        print_usage()


if __name__ == "__main__":
    sys.exit(main())
