"""A stand-in for NVIDIA's NVML. It replaces the C functions, so pynvml's own code still runs."""

import ctypes

import pynvml

from judgeloop_common.service import gpu

_COUNT_WITHOUT_CACHE = gpu._installed.__wrapped__


def install_gpus(monkeypatch, gibibytes, driver="580.65.06", cuda=13000):
    """Give this process a GPU of each size. GPU N has the UUID GPU-N, and one of size None reports none."""

    def answer(reference, value):
        reference._obj.value = value

    def handle(index, reference):
        ctypes.cast(reference, ctypes.POINTER(ctypes.c_size_t))[0] = index + 1

    def memory(device, reference):
        total = gibibytes[ctypes.cast(device, ctypes.c_void_p).value - 1]
        if total is None:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        reference._obj.total = int(total * 2**30)
        return None

    functions = {
        "nvmlInitWithFlags": lambda flags: None,
        "nvmlDeviceGetCount_v2": lambda count: answer(count, len(gibibytes)),
        "nvmlDeviceGetHandleByIndex_v2": lambda index, device: handle(index.value, device),
        "nvmlDeviceGetHandleByUUID": lambda uuid, device: handle(int(uuid.value[4:]), device),
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlSystemGetCudaDriverVersion": lambda version: answer(version, cuda),
        "nvmlSystemGetDriverVersion": lambda text, length: setattr(text, "value", driver.encode()),
    }

    def find(name):
        return lambda *arguments: functions[name](*arguments) or pynvml.NVML_SUCCESS

    monkeypatch.setattr(pynvml, "nvmlLib", object())
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", find)
    monkeypatch.setattr(gpu, "_installed", _COUNT_WITHOUT_CACHE)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
