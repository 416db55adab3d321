"""How each parser's time grows from a quarter of a megabyte of one tag to a megabyte: 4 is linear.

python -m benchmarks.judge_parsers
"""

import timeit
from contextlib import suppress

from judgeloop_common.errors import InputError
from tests.judge.parsers import PARSERS, UNITS


def seconds(parse, unit, size):
    sample = unit * (size // len(unit))

    def run():
        with suppress(InputError):
            parse(sample)

    return min(timeit.repeat(run, number=1, repeat=3))


if __name__ == "__main__":
    for name, parse in PARSERS.items():
        slowest, unit = max((seconds(parse, unit, 2**20), unit) for unit in UNITS)
        print(
            f"{name:18} {slowest * 1000:5.0f} ms on {unit!r:20} x{slowest / seconds(parse, unit, 2**18):.1f}"
        )
