"""One replica under torchft: stock Megatron at DP1, whose gradients torchft averages."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.training import get_args
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport

from benchmarks.ranks import timed_gpt
from megatron_ntp.compat import patches

TIMEOUT = timedelta(seconds=20)


class Replica(timed_gpt.Recorder):
    _quorum: tuple[int, int] | None = None

    @patches.handles("train")
    def train(self, stock: Any, forward: Any, model: Any, optimizer: Any, *rest: Any, **more: Any):
        params, adam, update = list(model[0].parameters()), optimizer.optimizer, optimizer.step

        def state() -> dict[str, Any]:
            return {"params": [param.data for param in params], "adam": adam.state_dict()}

        def heal(theirs: dict[str, Any]) -> None:
            torch._foreach_copy_([param.data for param in params], theirs["params"])
            adam.load_state_dict(theirs["adam"])

        def update_if_agreed() -> Any:
            self._has_committed = self._manager.should_commit()
            return update() if self._has_committed else (False, None, None)

        self._group = ProcessGroupGloo(TIMEOUT)
        self._manager = Manager(
            pg=self._group,
            load_state_dict=heal,
            state_dict=state,
            min_replica_size=1,
            rank=dist.get_rank(),
            world_size=int(os.environ["WORLD_SIZE"]),
            lighthouse_addr=self.options["lighthouse"],
            replica_id=f"replica{self.options['replica']}",
            hostname="127.0.0.1",
            checkpoint_transport=PGTransport(self._group, TIMEOUT, torch.device("cpu")),
        )
        optimizer.step = update_if_agreed
        return stock(forward, model, optimizer, *rest, **more)

    def current_step(self) -> int:
        return self._manager.current_step() + 1

    def train_step(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        self._manager.start_quorum()
        return super().train_step(stock, *args, **kwargs)

    @patches.handles("finalize_model_grads")
    def finalize_model_grads(self, stock: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        for buffer in model[0].buffers:
            self._manager.allreduce(buffer.grad_data).wait()

    def note_step(self) -> None:
        if not self._has_committed:
            return
        manager, replicas = self._manager, self._manager.num_participants()
        before, self._quorum = self._quorum, (self._group.size(), replicas)
        if dist.get_rank() == 0 and manager.participating_rank() == 0:
            samples, is_first = replicas * get_args().global_batch_size, before != self._quorum
            self.note("step", step=manager.current_step(), samples=samples, is_first=is_first)


if __name__ == "__main__":
    timed_gpt.main(Replica())
