"""How large a long run's report is, and how soon it and the live page open in Chromium.

    python -m benchmarks.report [--steps 500] [--folder KEPT_FOR_NEXT_TIME]

The run is made up: 64 groups of 8 samples a step, each of 200 words and judged on three criteria, with 256
validation rows and a second opinion on one sample in twenty. Its logs take about 1 GB.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.made_up_run import MadeUpRun
from tests.support.pages import chromium, live_page
from tests.support.services import judgeloop

GROUPS, SIZE, REPEATS = 64, 8, 5
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def make_run(path, steps):
    run = MadeUpRun(path, steps, GROUPS, SIZE, words=200, val_rows=256)
    for sample in range(0, steps * GROUPS * SIZE, 20):
        run.add_opinion(sample // (GROUPS * SIZE) + 1, sample // SIZE, sample % SIZE)
    run.add_alarm((1, 1, 0), (steps, steps * GROUPS - 1, 0))


async def seconds_to_paint(browser, url, selector):
    """The median, each time in a fresh browser context."""
    seconds = []
    for _ in range(REPEATS):
        page = await browser.new_page()
        start = time.perf_counter()
        await page.goto(url)
        await page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
        await page.evaluate(TWO_FRAMES)
        seconds.append(time.perf_counter() - start)
        await page.close()
    return statistics.median(seconds)


async def measure(run_dir):
    start = time.perf_counter()
    result = judgeloop("report", run_dir)
    assert result.returncode == 0, result.stderr
    seconds, report = time.perf_counter() - start, run_dir / "report.html"
    size, logs = report.stat().st_size, sum(path.stat().st_size for path in run_dir.glob("rollouts/*"))
    print(f"report: {size / 1e6:.1f} MB, {size / logs:.1%} of the logs, written in {seconds:.1f} s")
    views = {
        "overview": ("", "figure path"),
        "an alarm's sample": ("step=1&group=1&sample=0", ".linked"),
        "before and after": ("view=pairs", ".sides"),
    }
    async with chromium() as browser, live_page(run_dir) as live:
        for name, (fragment, selector) in views.items():
            times = [
                await seconds_to_paint(browser, f"{u}#{fragment}", selector) for u in (report.as_uri(), live)
            ]
            print(f"{name}: {times[0]:.2f} s in the report, {times[1]:.2f} s live", flush=True)
        page = await browser.new_page()
        await page.goto(f"{report.as_uri()}#view=samples")
        print(await page.inner_text(".selection"))
        start = time.perf_counter()
        await page.goto(f"{live}#view=samples&text=absent")
        await page.get_by_text("Nothing matches.").wait_for(timeout=0)
        print(f"a live search through every sample: {time.perf_counter() - start:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = (options.folder or Path(scratch) / "run").resolve()
        if not run_dir.exists():
            make_run(run_dir, options.steps)
        asyncio.run(measure(run_dir))


if __name__ == "__main__":
    main()
