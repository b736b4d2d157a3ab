"""Runs Triton's kernels, unchanged, in its interpreter."""

import dataclasses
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


def _compute_in_bf16(interpreter):
    """NumPy has no bf16, so the interpreter would add and multiply its bits as integers."""
    import torch

    handle, tl = interpreter.TensorHandle, interpreter.tl

    def widened(value):
        if not isinstance(value, handle):
            return value
        return handle((value.data.astype("uint32") << 16).view("float32"), tl.float32)

    def in_fp32(operation):
        def call(builder, first, *rest):
            if first.dtype.scalar != tl.bfloat16:
                return operation(builder, first, *rest)
            result = operation(builder, *map(widened, (first, *rest))).data
            if result.dtype != "float32":
                return handle(result, tl.int1)
            return handle(torch.tensor(result).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

        return call

    builder = interpreter.InterpreterBuilder
    for name in ("binary_op", "unary_op", "create_fma"):
        setattr(builder, name, in_fp32(getattr(builder, name)))


def _skip_needless_work(interpreter):
    builder = interpreter.interpreter_builder
    # These checks of each integer operation only ever fire in Triton's debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch, patched = interpreter._patch_lang, set()
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):
        """A kernel's helpers would patch the language again at each call, which is slow."""
        module = function.__globals__["__name__"]
        if module not in patched:
            patched.add(module)
            return patch(function)
        return None

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def install():
    before_import("triton", lambda: os.environ.update(TRITON_INTERPRET="1"))
    after_import("triton.runtime.autotuner", _keep_one_tuning)
    after_import("triton.runtime.interpreter", _allow_loop_bounds)
    after_import("triton.runtime.interpreter", _compute_in_bf16)
    after_import("triton.runtime.interpreter", _skip_needless_work)
