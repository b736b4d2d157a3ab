"""Takes the place of libnvidia-ml under the real nvidia-ml-py.

Its functions are C function pointers. They know only addresses, and read and write the layouts of
nvml.h there, whatever the caller believes those to be.

The node has `AS_ON_GPU_DEVICES` H100s. The JSON file `AS_ON_GPU_STATE`, which `change` writes, says
how they differ from `HEALTHY`. It is read at each call, so a test can break a running job's GPU.
"""

import ctypes
import json
import os
import re
import struct
import uuid
from ctypes import c_char_p, c_int, c_uint, c_ulonglong, c_void_p
from functools import cache
from pathlib import Path

DRIVER = b"580.65.06"
HEALTHY = {
    # "lost": fallen off the bus, but the driver still counts it. "removed": it no longer does.
    "bus": "on",
    "speed": 1,  # CUDA puts the fastest first, unless it is told to follow the bus
    "mig": False,
    "recovery_action": 0,
    "ecc_errors": 0,
    "xids": [],
    "links": [1] * 18,
    "cluster": 0,
    "clique": 0,
    "fabric_state": 3,
    "fabric_status": 0,
    "milliwatts": 700_000,
}
SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION = range(5)
NOT_FOUND, INSUFFICIENT_SIZE, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN = 6, 7, 15, 25, 999
_RECOVERY_ACTION_FIELD, _UNSIGNED_INT = 230, 1
TIMEOUT, NODE_REBOOT, _XID_EVENTS = 10, 2, 8
_FIELD_VALUE = struct.Struct("IIqqiiQ")
_FABRIC = "16siIB"  # cluster, status, clique, state
_FABRIC_BY_VERSION = {2: struct.Struct(f"I{_FABRIC}I"), 3: struct.Struct(f"I{_FABRIC}IB3x")}


def _changes(path):
    return json.loads(Path(path).read_text()) if path and os.path.exists(path) else {}


def change(path, slot, **fields):
    """Change the GPU in `slot` for every process whose `AS_ON_GPU_STATE` is `path`."""
    assert fields.keys() <= HEALTHY.keys()
    changes = _changes(path)
    changes.setdefault(str(slot), {}).update(fields)
    draft = Path(f"{path}.draft")
    draft.write_text(json.dumps(changes))
    draft.replace(path)


@cache
def uuid_of(slot):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(slot))}"


def _slots():
    changes = _changes(os.environ.get("AS_ON_GPU_STATE"))
    gpus = [
        HEALTHY | {"slot": slot, "uuid": uuid_of(slot)} | changes.get(str(slot), {})
        for slot in range(int(os.environ.get("AS_ON_GPU_DEVICES", 64)))
    ]
    # After Xid 79, or an ECC error that UVM sees, the driver marks every GPU of the node.
    if any(gpu["bus"] == "lost" or gpu["recovery_action"] == NODE_REBOOT for gpu in gpus):
        return [gpu | {"recovery_action": NODE_REBOOT} for gpu in gpus]
    return gpus


def needs_reboot():
    return _slots()[0]["recovery_action"] == NODE_REBOOT


def _counted():
    return [gpu for gpu in _slots() if gpu["bus"] != "removed"]


def uuids():
    """The GPUs that are on the bus, in NVML's order."""
    return [gpu["uuid"] for gpu in _slots() if gpu["bus"] == "on"]


def visible():
    """What CUDA would enumerate if this process started it now. It never looks again."""
    gpus = [gpu for gpu in _slots() if gpu["bus"] == "on"]
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        gpus.sort(key=lambda gpu: -gpu["speed"])
    present = [gpu["uuid"] for gpu in gpus]
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    chosen = []
    for name in names.split(","):
        if names.startswith("GPU-"):
            matches = [gpu for gpu in present if name and gpu.startswith(name)]
        else:
            index = re.match(r"\s*\+?(\d+)", name)
            matches = present[int(index[1]) :][:1] if index else []
        if len(matches) != 1:  # an invalid entry hides all that follow it
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


class _Refusal(Exception):
    """Carries a return code other than success."""


def _write(address, layout, *values):
    if not address:
        raise _Refusal(INVALID_ARGUMENT)
    data = struct.pack(layout, *values)
    ctypes.memmove(address, data, len(data))


def _write_text(address, room, text):
    if room <= len(text):
        raise _Refusal(INSUFFICIENT_SIZE)
    _write(address, f"{len(text) + 1}s", text)


def _reachable(gpu):
    if gpu["bus"] != "on":
        raise _Refusal(GPU_IS_LOST)
    return gpu


def _gpu(handle):
    if not handle or handle > len(slots := _slots()):
        raise _Refusal(INVALID_ARGUMENT)
    return _reachable(slots[handle - 1])


def _fabric(handle):
    gpu = _gpu(handle)
    return gpu["cluster"].to_bytes(16), gpu["fabric_status"], gpu["clique"], gpu["fabric_state"]


class _Exported:
    """Makes a method a C function with these argument types, which returns an `nvmlReturn_t`."""

    def __init__(self, *types, needs_init=True):
        self._prototype, self._needs_init = ctypes.CFUNCTYPE(c_int, *types), needs_init

    def __call__(self, method):
        self._method = method
        return self

    def __get__(self, library, owner):
        def call(*arguments):
            if self._needs_init and not library.users:
                return UNINITIALIZED
            try:
                self._method(library, *arguments)
            except _Refusal as refusal:
                return refusal.args[0]
            except Exception:  # ctypes would print it, and return anything
                return UNKNOWN
            return SUCCESS

        return self._prototype(call)


class Library:
    def __init__(self):
        self.users, self.event_sets = 0, []

    @_Exported(c_uint, needs_init=False)
    def nvmlInitWithFlags(self, flags):
        self.users += 1

    @_Exported()
    def nvmlShutdown(self):
        self.users -= 1

    @_Exported(c_void_p, c_uint)
    def nvmlSystemGetDriverVersion(self, text, room):
        _write_text(text, room, DRIVER)

    @_Exported(c_void_p)
    def nvmlDeviceGetCount_v2(self, count):
        _write(count, "I", len(_counted()))

    @_Exported(c_uint, c_void_p)
    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        if index >= len(gpus := _counted()):
            raise _Refusal(INVALID_ARGUMENT)
        _write(handle, "P", _reachable(gpus[index])["slot"] + 1)

    @_Exported(c_char_p, c_void_p)
    def nvmlDeviceGetHandleByUUID(self, name, handle):
        for other in _counted():
            _reachable(other)  # nvml.h: this call fails if *any* GPU has fallen off the bus
        if not (gpu := next((gpu for gpu in _counted() if gpu["uuid"].encode() == name), None)):
            raise _Refusal(NOT_FOUND)
        _write(handle, "P", _reachable(gpu)["slot"] + 1)

    @_Exported(c_void_p)
    def nvmlDeviceSetCpuAffinity(self, handle):
        _gpu(handle)

    @_Exported(c_void_p, c_void_p, c_void_p)
    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        _gpu(handle)
        _write(major, "i", int(os.environ.get("AS_ON_GPU_ARCHITECTURE", 9)))
        _write(minor, "i", 0)

    @_Exported(c_void_p, c_void_p, c_uint)
    def nvmlDeviceGetUUID(self, handle, text, room):
        _write_text(text, room, _gpu(handle)["uuid"].encode())

    @_Exported(c_void_p, c_void_p, c_uint)
    def nvmlDeviceGetName(self, handle, text, room):
        _gpu(handle)
        _write_text(text, room, b"NVIDIA H100 80GB HBM3")

    @_Exported(c_void_p, c_void_p, c_void_p)
    def nvmlDeviceGetMigMode(self, handle, current, pending):
        for address in (current, pending):
            _write(address, "I", _gpu(handle)["mig"])

    @_Exported(c_void_p, c_int, c_void_p)
    def nvmlDeviceGetFieldValues(self, handle, count, values):
        gpu = _gpu(handle)
        for address in range(values, values + count * _FIELD_VALUE.size, _FIELD_VALUE.size):
            field, scope, *_ = _FIELD_VALUE.unpack(ctypes.string_at(address, _FIELD_VALUE.size))
            is_known = field == _RECOVERY_ACTION_FIELD
            answer = (SUCCESS, gpu["recovery_action"]) if is_known else (NOT_SUPPORTED, 0)
            _write(address, _FIELD_VALUE.format, field, scope, 0, 0, _UNSIGNED_INT, *answer)

    @_Exported(c_void_p, c_uint, c_uint, c_void_p)
    def nvmlDeviceGetTotalEccErrors(self, handle, kind, counter, count):
        _write(count, "Q", _gpu(handle)["ecc_errors"] * (kind == 1))

    @_Exported(c_void_p)
    def nvmlEventSetCreate(self, events):
        self.event_sets.append(None)
        _write(events, "P", len(self.event_sets))

    @_Exported(c_void_p, c_ulonglong, c_void_p)
    def nvmlDeviceRegisterEvents(self, handle, kinds, events):
        if kinds != _XID_EVENTS:
            raise _Refusal(NOT_SUPPORTED)
        self.event_sets[events - 1] = handle, len(_gpu(handle)["xids"])  # earlier ones are not told

    @_Exported(c_void_p, c_void_p, c_uint)
    def nvmlEventSetWait_v2(self, events, data, milliseconds):
        handle, told = self.event_sets[events - 1]
        if told == len(xids := _gpu(handle)["xids"]):
            raise _Refusal(TIMEOUT)
        self.event_sets[events - 1] = handle, told + 1
        _write(data, "PQQII", handle, _XID_EVENTS, xids[told], 2**32 - 1, 2**32 - 1)

    @_Exported(c_void_p, c_uint, c_void_p)
    def nvmlDeviceGetNvLinkState(self, handle, link, is_active):
        if link >= len(links := _gpu(handle)["links"]):
            raise _Refusal(INVALID_ARGUMENT)
        _write(is_active, "I", links[link])

    @_Exported(c_void_p, c_void_p)
    def nvmlDeviceGetGpuFabricInfo(self, handle, info):
        _write(info, _FABRIC, *_fabric(handle))

    @_Exported(c_void_p, c_void_p)
    def nvmlDeviceGetGpuFabricInfoV(self, handle, info):
        stamp = c_uint.from_address(info).value
        version, size = divmod(stamp, 1 << 24)
        if not (layout := _FABRIC_BY_VERSION.get(version)) or size != layout.size:
            raise _Refusal(VERSION_MISMATCH)
        _write(info, layout.format, stamp, *_fabric(handle), *[0] * (version - 1))

    @_Exported(c_void_p, c_void_p)
    def nvmlDeviceGetPowerManagementLimit(self, handle, limit):
        _write(limit, "I", _gpu(handle)["milliwatts"])

    nvmlDeviceGetEnforcedPowerLimit = nvmlDeviceGetPowerManagementLimit

    @_Exported(c_void_p, c_void_p, c_void_p)
    def nvmlDeviceGetPowerManagementLimitConstraints(self, handle, least, most):
        _gpu(handle)
        _write(least, "I", 200_000)
        _write(most, "I", 700_000)

    @_Exported(c_void_p, c_void_p)
    def nvmlDeviceGetCurrentClocksEventReasons(self, handle, reasons):
        _gpu(handle)
        _write(reasons, "Q", 0)

    @_Exported(c_void_p, c_uint)
    def nvmlDeviceSetPowerManagementLimit(self, handle, limit):
        _gpu(handle)
        raise _Refusal(NO_PERMISSION)  # jobs do not run as root


def install(pynvml, assign=setattr):
    assign(pynvml, "nvmlLib", Library())
    assign(pynvml, "_nvmlGetFunctionPointer_cache", {})
