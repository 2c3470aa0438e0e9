"""The shipped rules, run by Prometheus's own tool on series that tell a story each."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

RULES = Path(__file__).parents[2] / "deploy/alerts.yml"

HEALTHY = {
    "up{}": "1x30",
    "depthguard_promised_fpr{}": "0.01x30",
    "depthguard_images_total{}": "0+1000x30",
    "depthguard_flagged_total{}": "0+10x30",
    'depthguard_shift_evidence{test="tail"}': "0.3x30",
    'depthguard_shift_evidence{test="body"}': "0.3x30",
    'depthguard_requests_total{route="infer",status="200"}': "0+1000x30",
    'depthguard_requests_total{route="infer",status="400"}': "0+100x30",
    "depthguard_reload_failed{}": "0x30",
    'depthguard_log_dropped_total{kind="lines"}': "0x30",
    'depthguard_probing_total{test="links"}': "0+1x30",
    'depthguard_probing_total{test="client"}': "0x30",
    "depthguard_unmonitored_total{}": "0x19 50x10",
}
TAIL = {'depthguard_shift_evidence{test="tail"}': "2x30", "depthguard_flagged_total{}": "0+50x30"}
STORIES = [
    ({}, []),
    (TAIL, ["AttackSuspected", "FlagsTooMany"]),
    (TAIL | {'depthguard_shift_evidence{test="body"}': "2x30"}, ["Drift", "FlagsTooMany"]),
    ({"up{}": "1x10 0x20"}, ["Down"]),
    ({'depthguard_requests_total{route="check",status="503"}': "0+50x30"}, ["NotChecking"]),
    ({"depthguard_reload_failed{}": "0x20 1x10"}, ["ReloadFailed"]),
    ({'depthguard_log_dropped_total{kind="lines"}': "0+1x30"}, ["LogIncomplete"]),
    ({'depthguard_probing_total{test="links"}': "0x25 200x5"}, ["Probing"]),
    ({'depthguard_probing_total{test="client"}': "0+10x30"}, ["Probing"]),
    ({"depthguard_unmonitored_total{}": "0+1000x30"}, ["MonitorDown"]),
]


def promtool(*arguments):
    if not shutil.which("promtool") and not os.environ.get("CI"):
        pytest.skip("needs promtool on the PATH")

    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_story_fires_its_alerts_and_no_other(tmp_path):
    tests = []
    for changes, alerts in STORIES:
        series = []
        for name, values in (HEALTHY | changes).items():
            series.append({"series": name.replace("{", '{job="j",instance="i",'), "values": values})

        firing = [{"labels": f'{{alertname="Depthguard{alert}"}}', "value": 1} for alert in alerts]
        query = {"expr": 'sum by(alertname) (ALERTS{alertstate="firing"})', "eval_time": "28m"}
        tests.append(
            {"interval": "1m", "input_series": series, "promql_expr_test": [query | {"exp_samples": firing}]}
        )

    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    promtool("check", "rules", RULES)
    promtool("test", "rules", tmp_path / "tests.yml")


@pytest.mark.parametrize(
    ("job", "up", "has_answered", "fires"),
    [
        ("j", "1x10 0x3000", True, True),
        ("j", "1x10 stale", True, True),
        ("j", "1x10 0x2000 1x1000", True, False),
        ("depthguard", "0x3000", False, True),
        ("other", "1x3000", False, True),
    ],
    ids=["down for two days", "its target is gone", "back again", "never up", "never found"],
)
def test_down_lasts_as_long_as_the_outage(tmp_path, job, up, has_answered, fires):
    series = [{"series": f'up{{job="{job}",instance="i"}}', "values": up}]
    if has_answered:
        series.append({"series": f'depthguard_promised_fpr{{job="{job}",instance="i"}}', "values": "0.01x10"})

    query = {"expr": 'count(ALERTS{alertname="DepthguardDown",alertstate="firing"})', "eval_time": "49h"}
    query["exp_samples"] = [{"labels": "{}", "value": 1}] if fires else []
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [query]}

    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "tests.yml")


def test_the_rules_name_metrics_that_the_service_has(start, infer, images, tmp_path):
    client = start(log=tmp_path, monitor=True)
    infer(client, images[:1])

    exported = set(re.findall(r"^depthguard_\w+", client.get("/metrics").text, re.MULTILINE))
    assert set(re.findall(r"depthguard_\w+", RULES.read_text("utf-8"))) <= exported
