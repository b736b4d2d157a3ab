"""CUDA graphs for each layer, whether Megatron's own or Transformer Engine's.

A graph has the addresses of DDP's buffers, so none outlives its generation. In a pipeline, graphs
also share memory by the order of a step's microbatches, so each count of those needs its own.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import cuda_graphs as megatrons

from megatron_ntp import device
from megatron_ntp.compat.mcore import te_state
from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.compat.patches import handles

_TE_GRAPHS = ("te_cuda_graphs", "cuda_graphs")
"""Where a layer keeps them, by the release."""


class CudaGraphs:
    def __init__(self) -> None:
        self._chunks: Chunks = ()
        self._helper: Any = None
        """Of TE's graphs, once Megatron's loop has first captured them."""
        self._captured_for: int | None = None
        self._are_bypassed = False
        self._planning: Callable[[], AbstractContextManager[int]] = lambda: nullcontext(0)

    def plan_with(self, planning: Callable[[], AbstractContextManager[int]]) -> None:
        """It sets the model up for this rank's next step, and gives that step's microbatches."""
        self._planning = planning

    def _microbatches(self) -> int:
        with self._planning() as count:
            return count

    @handles("TECudaGraphHelper.create_cudagraphs")
    def capture(self, stock: Callable[[Any], None], helper: Any) -> None:
        with self._planning() as count, device.graph_capture:
            self._helper, self._captured_for = helper, count
            stock(helper)

    @handles("create_cudagraphs")
    def capture_megatrons(self, stock: Callable[[], Any]) -> Any:
        """Each schedule ends with this call, which does nothing once they exist."""
        if megatrons._CudagraphGlobalRecord.cudagraph_created:
            return stock()
        with device.graph_capture:
            return stock()

    @handles("get_num_microbatches")
    def count_microbatches(self, stock: Callable[[], int]) -> int:
        return self._microbatches()

    def before_step(self, chunks: Chunks, depends_on_count: bool) -> None:
        self._chunks, count = chunks, self._microbatches()
        if depends_on_count and self._captured_for not in (None, count):
            self.delete()
            if self._helper:  # Megatron's own are captured at the end of the next step
                self._capture_again()
        self._captured_for = count

    @handles("CudaGraphManager.__call__")
    def replay(
        self,
        stock: Callable[..., Any],
        manager: Any,
        module: Any,
        args: Any,
        kwargs: Any,
        **rest: Any,
    ) -> Any:
        if not self._are_bypassed:
            return stock(manager, module, args, kwargs, **rest)
        return (manager.func or partial(torch.nn.Module.__call__, module))(*args, **kwargs)

    @contextmanager
    def bypassed(self, chunks: Chunks, frees_memory: bool) -> Iterator[None]:
        """Layers run without graphs in this block. `frees_memory` costs another capture."""
        self._chunks = chunks
        has_te_graphs = self._helper and self._helper.graphs_created()
        if frees_memory and (has_te_graphs or megatrons._CudagraphGlobalRecord.cudagraph_created):
            self.delete()
        with ExitStack() as undo:
            for module in (module for chunk in chunks for module in chunk.modules()):
                for name in (name for name in _TE_GRAPHS if vars(module).get(name)):
                    undo.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, [])
            self._are_bypassed = True
            undo.callback(setattr, self, "_are_bypassed", False)
            yield
        if frees_memory and has_te_graphs:
            self._capture_again()

    def _capture_again(self) -> None:
        gathering = [chunk for chunk in self._chunks if chunk.remove_forward_pre_hook_handles]
        for chunk in gathering:
            chunk.disable_forward_pre_hook(param_sync=False)
        self._helper._capture_finished = False
        self._helper.create_cudagraphs()
        for chunk in gathering:
            chunk.enable_forward_pre_hook()
        if gathering:
            self._helper.cuda_graph_set_manual_hooks()

    def delete(self) -> None:
        """An abort of NCCL does not return until each graph with one of its kernels is gone."""
        megatrons._set_capture_end()  # a fault may have come in the middle of one
        te_state.end_capture()
        if self._helper and self._helper.graphs_created():
            self._helper.delete_cuda_graphs()
        megatrons.delete_cuda_graphs()
        for module in (module for chunk in self._chunks for module in chunk.modules()):
            if isinstance(module, megatrons.CudaGraphManager):
                module.cudagraph_runners.clear()
                module.custom_cudagraphs_lookup_table.clear()
        gc.collect()
        if megatrons.CudaGraphManager.global_capture_stream:
            # Cached inputs, as the rotary angles are, count their uses in the graphs that are gone.
            for tensor in (each for each in gc.get_objects() if type(each) is torch.Tensor):
                vars(tensor).pop("cg_buffer_metadata", None)
