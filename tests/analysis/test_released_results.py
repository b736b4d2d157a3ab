"""`check`, `simulate` and `plan` print the JSON that they did at 59b9083.

Each file in results/ holds a command and that commit's output. A change that means to move an
estimate replaces the number, and says why under `corrected`. The keys stay. Those that came
later are in `ADDED`.
"""

import json
from pathlib import Path

import pytest

from megatron_ntp.estimate.config.job_config import megatron_flags

RESULTS = Path(__file__).with_name("results")
ADDED = {
    "mirror_bytes_per_second_per_node",
    "degraded_throughput",
    "degraded_shape",
    "unknown",
    "dropped_throughput",
    "fits",
    "survives",
    "assumptions",
    "doubts",
    "recommendation",
}
ADDED |= {"restart-with-spares", "ntp-with-spares", "best_other", "gpu_hours_saved_vs_best_other"}
ADDED |= {"ntp-from-queue", "dispatcher", "spares"}
# Other commands had these from the start.
ADDED_TO = {"simulate": {"refused"}, "plan": {"notes"}}


def without(added, value):
    if isinstance(value, list):
        return [without(added, item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: without(added, item) for key, item in value.items() if key not in added}


def up_to_rounding(value):
    match value:
        case dict():
            return {key: up_to_rounding(item) for key, item in value.items()}
        case list():
            return [up_to_rounding(item) for item in value]
        case float():
            return pytest.approx(value, rel=1e-9)
    return value


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*.json")), ids=lambda path: path.stem)
def test_keys_and_numbers_are_as_released(cli, check, configs, tmp_path, path):
    released = json.loads(path.read_text())
    command, config, *options = released["command"].split()
    options = [RESULTS / word if word.endswith(".csv") else word for word in options]
    # At that commit, the configs had the default batch policy.
    lines = (configs / config).read_text().splitlines(keepends=True)
    config = tmp_path / config
    config.write_text("".join(line for line in lines if not line.startswith("ntp-batch-policy")))
    if command == "check":
        result = check(*megatron_flags(config), *options, "--json")
    else:
        result = cli(command, config, *options, "--json", "--set", "failures.node-share=0")
    added = ADDED | ADDED_TO.get(command, set()) | ({"sensitivity"} - released["result"].keys())
    result = without(added, result)
    assert result == up_to_rounding(released["result"])
