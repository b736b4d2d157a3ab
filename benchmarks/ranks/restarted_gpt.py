"""The timed script for another launcher: stock Megatron, with only what it needs to run on CPU."""

from typing import Any

from megatron_ntp.compat import patches
from megatron_ntp.compat.megatron_lm import offers, release
from megatron_ntp.trainers.megatron_lm.fallbacks import Fallbacks


class OnItsOwn(Fallbacks):
    @patches.handles("pretrain")
    def pretrain(self, stock: Any, config: Any, *rest: Any, **options: Any) -> None:
        release.register_config(config)
        stock(config, *rest, **options)


if __name__ == "__main__":
    offers.install()
    from benchmarks.ranks import timed_gpt  # after the patches: it takes `pretrain` by name

    with patches.handled_by(OnItsOwn(announce=False)):
        timed_gpt.main(timed_gpt.Recorder())
