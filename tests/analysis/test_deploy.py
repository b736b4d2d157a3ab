"""The files in deploy/ agree with the metrics and the commands that they use."""

import json
import os
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from event_samples import eventful_run
from prometheus_client.parser import text_string_to_metric_families

from megatron_ntp.agent import flags
from megatron_ntp.config import NtpConfig
from megatron_ntp.errors import UserError
from megatron_ntp.events.metrics import LiveGoodput

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PANELS = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
ODD_NAME = 'say "hi"\\\n{x} \udcff'


@pytest.fixture
def metrics(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_JOB_NAME", ODD_NAME)
    live, (config, _) = LiveGoodput(), NtpConfig.split_from(["--ntp-label", "team=a=b"])
    for record in eventful_run():
        live.observe(record)
    live.write_prometheus(path := tmp_path / "metrics.prom", config.labels)
    return path


def samples(path):
    return [
        s for family in text_string_to_metric_families(path.read_text()) for s in family.samples
    ]


def test_each_series_has_the_jobs_labels_and_one_state_holds(metrics):
    name = ODD_NAME.replace("\udcff", "\ufffd")
    labels = {"slurm_job_id": "77", "slurm_job_name": name, "team": "a=b"}
    assert all(labels.items() <= sample.labels.items() for sample in samples(metrics))
    states = {s.labels["state"]: s.value for s in samples(metrics) if "state" in s.labels}
    assert states.pop("finished") == 1 and list(states.values()) == [0] * 4


@pytest.mark.parametrize("label", ["team", "my-team=a", "__name__=a", "state=a", "a=\n"])
def test_a_label_that_prometheus_would_refuse_is_refused(label):
    with pytest.raises(UserError, match="--ntp-label"):
        NtpConfig.split_from(["--ntp-label", label])


@pytest.mark.parametrize("name", ["alerts.yaml", "grafana.json"])
def test_only_metrics_that_exist_are_used(metrics, name):
    used = set(re.findall(r"megatron_ntp_\w+", (DEPLOY / name).read_text()))
    assert len(used) > 4 and used <= {sample.name for sample in samples(metrics)}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")
def test_promtool_passes_the_alerts_and_the_dashboards_queries(tmp_path):
    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
    rules = [{"record": f"panel{i}", "expr": query} for i, query in enumerate(queries)]
    (panels := tmp_path / "panels.yaml").write_text(
        json.dumps({"groups": [{"name": "panels", "rules": rules}]})
    )
    subprocess.run(["promtool", "check", "rules", panels, DEPLOY / "alerts.yaml"], check=True)
    subprocess.run(["promtool", "test", "rules", DEPLOY / "alerts_test.yaml"], check=True)


def words_given_to(program, command, tmp_path, **env):
    (spy := tmp_path / program).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    spy.chmod(0o755)
    env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    return subprocess.check_output(command, env=env, cwd=ROOT, text=True).splitlines()


def test_the_container_script_gives_srun_its_flags_and_run_the_job(tmp_path):
    command = ["bash", DEPLOY / "pyxis.sbatch", "my image", tmp_path, __file__, "--bf16"]
    words = words_given_to("srun", command, tmp_path)
    start = words.index("megatron-ntp")
    assert {"--no-kill", "--container-image=my image"} <= set(words[:start])
    launch = flags.parse(words[start + 2 :], {})
    assert launch.script == __file__ and {"--bf16", "--enable-ntp"} <= set(launch.arguments)


@pytest.mark.parametrize("name", ["deepseek-v3", "mixtral-8x7b"])
@pytest.mark.parametrize(("env", "asks"), [({}, True), ({"REPLACE_NODE": ""}, False)])
def test_a_shipped_job_asks_for_nodes_unless_it_is_told_not_to(tmp_path, name, env, asks):
    command = ["bash", f"configs/{name}.sbatch", tmp_path, __file__]
    (tmp_path / "squeue").symlink_to("/bin/true")
    words = words_given_to("srun", command, tmp_path, **env)
    launch = flags.parse(words[words.index("run") + 1 :], {})
    assert launch.replace_node == (str(ROOT / "configs/replace_node.sh") if asks else None)


def test_a_launch_that_fails_is_not_excused_by_the_last_ones_end(tmp_path):
    (tmp_path / "ntp").mkdir()
    (tmp_path / "ntp/events.jsonl").write_text('{"v": 1, "event": "finished"}\n')
    script = 'srun() { return 3; }; squeue() { :; }; source configs/launch.sh; ntp_launch "$0"'
    assert subprocess.run(["bash", "-c", script, tmp_path], cwd=ROOT).returncode == 3


def test_a_replaced_pod_rejoins(tmp_path):
    _, job = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    command = [*container["command"], *container["args"]]
    words = words_given_to(
        "megatron-ntp", command, tmp_path, FAILURES="1", JOB_COMPLETION_INDEX="2"
    )
    here = {
        "gpu": "8",
        "ntp-0.ntp": "localhost",
        "/workspace/Megatron-LM/pretrain_gpt.py": __file__,
    }
    launch = flags.parse([here.get(word, word) for word in words[1:]], {})
    assert (launch.rejoin, launch.node, launch.nodes) == (True, 2, job["spec"]["completions"])


def test_the_version_is_the_packages(cli):
    assert cli("--version") == f"megatron-ntp {version('megatron-ntp')}\n"
