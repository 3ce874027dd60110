"""The parts that depend on the host say what they could not run."""

from pathlib import Path

import pytest

from harness import hardware, systems
from harness.figures import Runs, Verdict
from harness.parts import cores
from harness.settings import TCP, Settings


def test_too_few_cores_give_no_figure(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setattr(hardware, "cores", lambda: 15)
    (table,) = cores.measure(Settings(tmp_path))
    assert table.rows == [{"Not run": "It needs 16 cores, and has 15."}]


def test_without_open_mpi_only_our_own_ratio_is_judged(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    monkeypatch.setenv("PATH", str(tmp_path))
    times = {cores.ONE_SERVER: Runs([6]), cores.ONE_COPY: Runs([4]), cores.TWO_COPIES: Runs([5])}
    table = cores.targets_table({TCP: times}, systems.why_no_mpi(Settings(tmp_path)))
    assert "Open MPI is absent" in table.title
    assert [row["Target"] for row in table.rows] == [Verdict(1.25, False), "not judged"]
