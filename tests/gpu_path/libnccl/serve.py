"""Imports PyTorch once, and runs each case that is named on a line of input in a fork.

The answer is a line of JSON: the fork's exit code and its output.
"""

import faulthandler
import gc
import json
import os
import sys
import tempfile
import traceback

import cases
import torch

from megatron_ntp import device
from megatron_ntp.compat.comm import groups

# Less than the minute for which PyTorch's watchdog sleeps after an error, unless told not to.
HANG_SECONDS = 40


def fill(tensor, value):
    """The one kernel that the product needs here, as a copy."""
    return tensor.copy_(torch.full(tensor.shape, value, dtype=tensor.dtype), non_blocking=True)


def run(name, *arguments):
    faulthandler.enable()
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    try:
        torch.cuda.set_device(0)
        assert device.has_gpu()
        groups.make_abortable()
        getattr(cases, name)(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main():
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("fill_.Scalar", fill, "CUDA")
    gc.freeze()
    for line in sys.stdin:
        with tempfile.TemporaryFile("w+") as output:
            if (child := os.fork()) == 0:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                run(*line.split())
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            output.seek(0)
            print(json.dumps([code, output.read()]), flush=True)


if __name__ == "__main__":
    main()
