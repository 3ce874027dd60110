import re
import subprocess
import sys
from pathlib import Path

from nodes import DEADLINE, wait_until

MANUAL = Path(__file__).parents[3] / "docs/reference/status.md"


def promtool_check(kind, *files, text=None):
    command = [Path(sys.executable).with_name("promtool"), "check", kind, *files]
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=DEADLINE)
    assert result.returncode == 0, result.stdout + result.stderr


def scrape(job):
    text = job.fetch("metrics")
    promtool_check("metrics", text=text)
    series = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    values = {re.sub(r',host="[^"]*"', "", name): float(value) for name, value in series}
    assert len(values) == len(series)
    return values


def test_metrics_are_well_formed_in_each_phase_and_all_in_the_manual(job):
    job.start("scheduler")
    job.start("worker 0")
    assert scrape(job)['kvstore_phase{phase="starting"}'] == 1

    job.cue("pause 2 200")
    job.begin().await_status(lambda status: status["stragglers"] == [2])
    before = scrape(job)
    assert [before[f'kvstore_straggler{{role="worker",rank="{i}"}}'] for i in range(3)] == [0, 0, 1]
    assert {name.partition("{")[0] for name in before} == set(
        re.findall(r"`(kvstore_\w+)`", MANUAL.read_text())
    )

    job.kill("server 1")
    job.await_finding("is dead")
    after = scrape(job)
    assert after['kvstore_healthy{role="server",rank="1"}'] == 0
    assert (after["kvstore_server_deaths_total"], after["kvstore_fewest_copies"]) == (1, 1)
    steps = 'kvstore_steps_total{role="worker",rank="0"}'
    wait_until(lambda: scrape(job)[steps] > after[steps])
    job.finish(deaths=1)


def test_the_manuals_alerts(tmp_path):
    rules = tmp_path / "rules.yml"
    rules.write_text(re.search(r"```yaml\n(groups:.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    promtool_check("rules", rules)
