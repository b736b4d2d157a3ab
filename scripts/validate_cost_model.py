"""Compares the cost model with published training runs. docs/plan.md holds the result."""

from megatron_ntp.estimate.config.model import Model
from published_runs import (
    BILLIONS,
    FITTED,
    FULL,
    HELD_OUT_DENSE,
    HELD_OUT_MIXTURES,
    KORTHIKANTI,
    MODELS,
    SELECTIVE,
    held_out_on_h100_and_b200,
    korthikanti_estimate,
    mean_error,
    runs,
)

GROUPS = {"held out, dense": HELD_OUT_DENSE, "held out, MoE": HELD_OUT_MIXTURES, "fitted": FITTED}


def main() -> None:
    for role, group in GROUPS.items():
        print(f"\n== {role}: mean error {mean_error(runs(group)):.1%}")
        for title, source in group.items():
            print(f"\npublished   model   error    GiB  {title}: {mean_error(list(source())):.1%}")
            for run in source():
                seconds = f"{run.published_seconds:9.2f} {run.estimate.step_seconds:7.2f}"
                size = run.estimate.gpu_memory_bytes / 2**30
                print(f"{seconds} {run.error:+7.1%} {size:6.1f}  {run.name}")
    some = held_out_on_h100_and_b200()
    print(f"\n== all {len(some)} held out on H100 and B200: mean error {mean_error(some):.1%}")
    print(f"\n{'parameters, billions':22} published   model")
    for name, billions in BILLIONS.items():
        flags = MODELS[name] | {"seq_length": 4096}
        print(f"{name:22} {billions:9} {Model.from_flags(flags).parameters / 1e9:7.2f}")
    print("\nmodel  GiB, TP only      GiB, SP + selective  gain over full recomputation")
    for name, (_, seconds, sizes) in KORTHIKANTI.items():
        plain, full, selective = (korthikanti_estimate(name, s) for s in ({}, FULL, SELECTIVE))
        print(
            f"{name:5} {plain.activation_bytes / 2**30:7.2f} ({sizes[0]:6.2f})"
            f" {selective.activation_bytes / 2**30:8.2f} ({sizes[1]:5.2f})"
            f" {full.step_seconds / selective.step_seconds - 1:10.1%}"
            f" ({seconds[0] / seconds[1] - 1:.1%})"
        )


if __name__ == "__main__":
    main()
