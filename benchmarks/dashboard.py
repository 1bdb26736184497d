"""How long `milepost view` takes to draw a long run in Chromium, from the command to the last curve.

The run is a real one's folder, with its steps repeated and every number moved at random.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

ALL_DRAWN = """() => document.querySelector(".times") && new Promise(
    (done) => requestAnimationFrame(() => requestAnimationFrame(() => done(true))))"""


def lengthen(run: Path, folder: Path, steps: int) -> None:
    for name in ("run.json", "config.toml"):
        shutil.copy(run / name, folder)
    rows, rng = (
        [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()],
        random.Random(0),
    )
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "evals.jsonl").open("w") as evals:
        for step in range(1, steps + 1):
            row = {name: value and value * rng.uniform(0.8, 1.2) for name, value in rng.choice(rows).items()}
            print(json.dumps(row | {"step": step}), file=metrics)
            if step % 10 == 0:
                print(json.dumps({"step": step, "name": "held_out", "reward": rng.random()}), file=evals)


def open_once(browser: Browser, folder: Path) -> tuple[float, float]:
    """Seconds until the address is printed, and from then until the curves are drawn."""
    page, began = browser.new_page(viewport={"width": 1920, "height": 1080}), time.perf_counter()
    command = [sys.executable, "-m", "milepost", "view", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address, served = server.stdout.readline().split()[1], time.perf_counter()
            page.goto(address)
            page.wait_for_function(ALL_DRAWN)
            return served - began, time.perf_counter() - served
        finally:
            server.terminate()
            page.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="any run's folder, such as runs/sums")
    parser.add_argument("--steps", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        lengthen(arguments.run, Path(folder), arguments.steps)
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[offline, "--disable-gpu"]
        )
        times = [open_once(browser, Path(folder)) for _ in range(5)]
        size_mib = Path(folder, "metrics.jsonl").stat().st_size / 2**20
    start, draw = map(statistics.median, zip(*times, strict=True))
    totals = [sum(pair) for pair in times]
    print(f"{arguments.steps:,} steps in {size_mib:.0f} MiB: {start:.2f} s to start, {draw:.2f} s to draw.")
    print(f"In all {statistics.median(totals):.2f} s, and at most {max(totals):.2f} s.")


if __name__ == "__main__":
    main()
