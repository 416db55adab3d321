"""The main memory that a launcher asks for."""

import math

from judgeloop.check.hardware import main_memory
from judgeloop.check.report import Report
from judgeloop_common.recipe import Recipe

_HEADROOM = 1.2
"""A job that passes its request may be killed, and the check's figure is an estimate."""


def requested_gibibytes(recipe: Recipe, report: Report) -> dict[str, int]:
    """Return the GiB for one replica or node of each service that the check has an estimate for."""
    services = main_memory(recipe, report.memory) if report.memory else {}
    return {service: math.ceil(_HEADROOM * count / 2**30) for service, count in services.items()}
