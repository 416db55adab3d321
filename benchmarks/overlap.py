"""How much of a slow judge the learner sees. Whole runs, with every service in its own process.

    python -m benchmarks.overlap [--steps 24]

The first run has an instant judge, and sets the step time. In the others each verdict takes twice that.
The judge service asks a provider on loopback, whose verdicts vary with the text, so groups are not flat.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from tests.support.provider import Provider
from tests.support.runs import read_lines, write_recipe
from tests.support.services import judgeloop

STALENESS = 4
WARM_UP_STEPS = STALENESS + 2  # the first five steps' samples all start at once


def measure(options, latency, staleness, steps):
    """The steady state's seconds a step, and the share of them spent waiting on the judge."""
    with Provider(latency=latency) as provider, tempfile.TemporaryDirectory() as folder:
        criteria = [{"text": f"Criterion {number} is met.", "weight": 2**number} for number in range(5)]
        recipe = write_recipe(
            Path(folder),
            options.model,
            rows=steps,
            val_rows=0,
            judge={
                "backend": {"kind": "openai", "url": provider.url, "model": "judge"},
                "tasks": {"task": {"grader": "rubric", "criteria": criteria}},
            },
            data={"prompt_template": "Write a long story about the sea, and call it: {{ prompt }}"},
            rollout={"max_new_tokens": options.tokens},
            train={"prompts_per_step": 1, "group_size": 8, "max_staleness": staleness, "learning_rate": 1e-5},
        )
        result = judgeloop("run", recipe, "model.lora.rank=16", timeout=3600)
        assert result.returncode == 0, result.stderr
        # The last steps are left out too: nothing is generated beside them.
        steady = read_lines(Path(folder) / "run/metrics.jsonl")[
            slice(WARM_UP_STEPS, -staleness) if staleness else slice(1, None)
        ]
    assert not any(line["groups_flat"] for line in steady)
    seconds = statistics.fmean(line["step_seconds"] for line in steady)
    return seconds, statistics.fmean(line["idle_seconds"]["judge"] for line in steady) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=26)
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()

    instant, waited = measure(options, 0, STALENESS, options.steps)
    print(
        f"instant judge, staleness {STALENESS}: {instant:.2f} s a step, {waited:.1%} on the judge", flush=True
    )
    for staleness, steps in ((STALENESS, options.steps), (0, 4)):
        seconds, waited = measure(options, 2 * instant, staleness, steps)
        print(
            f"{2 * instant:.1f} s judge, staleness {staleness}: {seconds:.2f} s a step "
            f"({seconds / instant:.2f}x), {waited:.1%} on the judge",
            flush=True,
        )


if __name__ == "__main__":
    main()
