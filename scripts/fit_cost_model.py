"""Prints the constants that best match the fitted runs. It never looks at the held-out ones."""

from functools import cache
from unittest.mock import patch

from msgspec.structs import replace

from megatron_ntp.estimate.config.hardware import load_hardware
from megatron_ntp.estimate.cost import kernels, loss
from published_runs import FITTED, mean_error, runs

# Each with the range that is plausible. Those in lower case are H100's, which GB200 shares.
RANGES = {
    "matmul_efficiency": (0.6, 0.8),
    "attention_efficiency": (0.4, 0.65),
    "flash_efficiency": (0.25, 0.4),
    "FP8_EFFICIENCY": (0.75, 1.0),
    "USERBUFFERS_COST": (0.1, 0.6),
    "EXPERT_OVERLAP_COST": (0.1, 0.6),
    "LAUNCH_SECONDS": (0.5e-3, 3e-3),
    "EXPERT_SECONDS": (0.0, 4e-4),
    "GRAPHED_SHARE": (0.1, 0.9),
}
STEPS = 20
built_in = cache(load_hardware)


def error_with(values: dict[str, float]) -> float:
    of_gpu = {name: value for name, value in values.items() if name.islower()}
    general = {name: value for name, value in values.items() if name.isupper()}

    def hardware(name: str) -> object:
        return replace(built_in(name), **({} if name == "a100" else of_gpu))

    with patch.multiple(kernels, **general), patch.object(loss, "load_hardware", hardware):
        return mean_error(runs(FITTED))


def main() -> None:
    best = {name: getattr(built_in("h100") if name.islower() else kernels, name) for name in RANGES}
    before, least = None, error_with(best)
    while best != before:
        before = best
        for name, (low, high) in RANGES.items():
            for step in (-(high - low) / STEPS, (high - low) / STEPS):
                while low <= (value := round(best[name] + step, 6)) <= high:
                    if (error := error_with(best | {name: value})) > least - 1e-4:
                        break
                    best, least = best | {name: value}, error
    print(*(f"{name} = {value:g}" for name, value in best.items()), sep="\n")
    print(f"mean error {least:.1%}")


if __name__ == "__main__":
    main()
