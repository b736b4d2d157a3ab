"""The timed script for another launcher: stock Megatron, with only what it needs to run on CPU."""

from typing import Any

from megatron_ntp.compat import patches, release
from megatron_ntp.rank.fallbacks import Fallbacks


class OnItsOwn(Fallbacks):
    @patches.handles("pretrain")
    def pretrain(self, stock: Any, config: Any, *rest: Any, **options: Any) -> None:
        release.register_config(config)
        stock(config, *rest, **options)


if __name__ == "__main__":
    patches.install()
    from benchmarks.ranks import timed_gpt  # after the patches: it takes `pretrain` by name

    with patches.handled_by(OnItsOwn(announce=False)):
        timed_gpt.main(timed_gpt.Recorder())
