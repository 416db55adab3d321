"""Lists and measures GPUs through NVML, without importing torch."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress

import pynvml
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector


@functools.cache
def _installed() -> int:
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0


def visible_gpus() -> list[str]:
    """Return the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    everything = [str(index) for index in range(_installed())]
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None or not everything:
        return everything
    names = [name.strip() for name in named.split(",")]
    return [name for name in names if name in everything or name.startswith(("GPU-", "MIG-"))]


def device_handle(name: str) -> object:
    """Return NVML's handle of one of the `visible_gpus`."""
    if name.isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(name))
    return pynvml.nvmlDeviceGetHandleByUUID(name)


class GpuCollector(Collector):
    """Gives Prometheus the utilisation and memory of the visible GPUs, read at each scrape."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        busy = GaugeMetricFamily(
            "judgeloop_gpu_utilization_ratio", "Time with a kernel running.", labels=["gpu"]
        )
        used = GaugeMetricFamily("judgeloop_gpu_memory_used_bytes", "GPU memory in use.", labels=["gpu"])
        total = GaugeMetricFamily("judgeloop_gpu_memory_total_bytes", "GPU memory in all.", labels=["gpu"])
        for name in visible_gpus():
            with suppress(pynvml.NVMLError):  # a MIG slice reports memory, but no utilisation
                handle = device_handle(name)
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                used.add_metric([name], memory.used)
                total.add_metric([name], memory.total)
                busy.add_metric([name], pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
        yield from (family for family in (busy, used, total) if family.samples)
