"""Takes the place of libnvidia-ml under the real nvidia-ml-py, so no real limit is ever set.

Each GPU is a JSON file, which like a real limit outlives the process that wrote it. Units are
milliwatts, and the return codes are those that NVML's header documents.
"""

import json
import os
from pathlib import Path

from megatron_ntp.power.nvml import NvmlPower, pynvml

HOOK = "nvml_stand_in:service"


class Machine:
    """The tests' view of the GPUs."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.env = {
            "NVML_STAND_IN": str(self.directory),
            "MEGATRON_NTP_POWER_DIR": str(self.directory / "records"),
        }

    def add(self, *gpus, **fields):
        self.directory.mkdir(exist_ok=True)
        state = {"limit": 500_000, "minimum": 200_000, "maximum": 700_000, "outside_cap": 10**9}
        state |= {"reasons": 0, "is_root": True, "error": 0, "history": []}
        for gpu in gpus:
            self._save(gpu, state | fields)

    def state(self, gpu):
        return json.loads((self.directory / f"{gpu}.gpu").read_text())

    def change(self, gpu, **fields):
        self._save(gpu, self.state(gpu) | fields)

    def _save(self, gpu, state):
        draft = self.directory / f"draft{os.getpid()}"
        draft.write_text(json.dumps(state))
        draft.replace(self.directory / f"{gpu}.gpu")

    def gpus(self):
        return sorted(path.stem for path in self.directory.glob("*.gpu"))

    def watts(self):
        return [self.state(gpu)["limit"] / 1000 for gpu in self.gpus()]

    def records(self):
        return sorted(path.stem for path in self.directory.glob("records/*.json"))


def _query(*answers):
    def call(self, handle, *pointers):
        if not self.is_initialized:
            return pynvml.NVML_ERROR_UNINITIALIZED
        state = self.machine.state(self.gpu_of(handle))
        if not state["error"]:
            for pointer, answer in zip(pointers, answers, strict=True):
                pointer._obj.value = answer(state)
        return state["error"]

    return call


class OldLibrary:
    """A driver from before throttle reasons were renamed."""

    def __init__(self, machine):
        self.machine, self.is_initialized, self._handles = machine, False, {}

    def gpu_of(self, handle):
        return self._handles[pynvml.addressof(handle.contents)][0]

    def nvmlInitWithFlags(self, flags):
        self.is_initialized = True
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, pointer):
        if not self.is_initialized:
            return pynvml.NVML_ERROR_UNINITIALIZED
        if (gpu := uuid.value.decode()) not in self.machine.gpus():
            return pynvml.NVML_ERROR_NOT_FOUND
        pointer._obj.contents = target = pointer._obj._type_()
        self._handles[pynvml.addressof(target)] = gpu, target
        return pynvml.NVML_SUCCESS

    nvmlDeviceGetPowerManagementLimit = _query(lambda gpu: gpu["limit"])
    nvmlDeviceGetEnforcedPowerLimit = _query(lambda gpu: min(gpu["limit"], gpu["outside_cap"]))
    nvmlDeviceGetCurrentClocksThrottleReasons = _query(lambda gpu: gpu["reasons"])
    nvmlDeviceGetPowerManagementLimitConstraints = _query(
        lambda gpu: gpu["minimum"], lambda gpu: gpu["maximum"]
    )

    def nvmlDeviceSetPowerManagementLimit(self, handle, limit):
        if not self.is_initialized:
            return pynvml.NVML_ERROR_UNINITIALIZED
        state = self.machine.state(gpu := self.gpu_of(handle))
        if state["error"]:
            return state["error"]
        if not state["is_root"]:
            return pynvml.NVML_ERROR_NO_PERMISSION
        if not state["minimum"] <= limit.value <= state["maximum"]:
            return pynvml.NVML_ERROR_INVALID_ARGUMENT
        self.machine.change(gpu, limit=limit.value, history=[*state["history"], limit.value])
        return pynvml.NVML_SUCCESS


class Library(OldLibrary):
    nvmlDeviceGetCurrentClocksEventReasons = OldLibrary.nvmlDeviceGetCurrentClocksThrottleReasons


def install(library, assign=setattr):
    assign(pynvml, "nvmlLib", library)
    assign(pynvml, "_nvmlGetFunctionPointer_cache", {})


def service():
    """For `--ntp-power-boost`: the product's own NVML service, over the stand-in."""
    install(Library(Machine(os.environ["NVML_STAND_IN"])))
    return NvmlPower()
