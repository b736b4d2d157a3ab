"""Runs Triton's kernels, unchanged, in its interpreter."""

import os

from stand_in.hooks import after_import, before_import


def _keep_one_tuning(autotuner):
    """Nothing can be timed here. The last tuning has the largest blocks, so the fewest programs."""
    build = autotuner.Autotuner.__init__

    def with_last(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.configs = self.configs[-1:]

    autotuner.Autotuner.__init__ = with_last


def _allow_loop_bounds(interpreter):
    """The interpreter's scalars are arrays of one element, which NumPy 2.5 refuses as ints."""
    patch = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = with_index


def install():
    before_import("triton", lambda: os.environ.update(TRITON_INTERPRET="1"))
    after_import("triton.runtime.autotuner", _keep_one_tuning)
    after_import("triton.runtime.interpreter", _allow_loop_bounds)
