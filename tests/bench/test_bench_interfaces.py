"""A feature gives a time only if the interface did its work."""

import re
from pathlib import Path

import pytest

from harness.parts import interfaces
from interfaces import driver
from interfaces.batch import Batch, Calls, Place
from interfaces.features import FEATURES, SIZES, Trial, WrongResultError
from interfaces.floor import Floor


class Lazy(Floor):
    """The floor, but one call does nothing, and codecs are ignored."""

    def __init__(self, skipped: str | None) -> None:
        super().__init__(Place(Path(), "floor"))
        self._skipped = skipped

    def bind(self, batch: Batch) -> Calls:
        codec, batch.codec = batch.codec, "none"
        calls = super().bind(batch)
        batch.codec = codec
        return calls | ({self._skipped: lambda: None} if self._skipped else {})


def use(feature: str, skipped: str | None, folder: Path) -> dict[str, float]:
    interface = Lazy(skipped)
    try:
        return FEATURES[feature].medians(Trial(interface, "list", folder), repeats=2)
    finally:
        interface.close()


@pytest.mark.parametrize(
    ("feature", "skipped"),
    [
        *(("checkpoint", call) for call in ("save", "load", "export")),
        ("init", "init"),
        ("pushpull", "pushpull"),
        ("reader", "read"),
        ("rows", "push_rows"),
        ("rows", "pull_rows"),
        ("unseen-rows", "pull_rows"),
    ],
)
def test_a_call_that_does_nothing_is_caught(feature: str, skipped: str, tmp_path: Path) -> None:
    assert use(feature, None, tmp_path)
    with pytest.raises(WrongResultError):
        use(feature, skipped, tmp_path)


def test_a_push_that_was_not_compressed_is_caught(tmp_path: Path) -> None:
    with pytest.raises(WrongResultError):
        use("2bit", None, tmp_path)


def test_the_harness_and_the_driver_agree_on_names() -> None:
    for interface in interfaces.INTERFACES.values():
        # The source is read, since PyTorch and MXNet may be absent.
        module, kind = interface.driver.split(":")
        source = Path(driver.__file__).with_name(f"{module}.py").read_text()
        assert re.search(rf"^class {kind}\b", source, re.MULTILINE)
    assert set(interfaces.SIZES) == set(SIZES)


def test_a_ratio_needs_both_of_its_times() -> None:
    plain, coded = interfaces.ratios_table(
        {
            ("PushPull", "large"): {"cpp": 2.0, "mpi": 8.0, "numpy": 3.0},
            ("PushPull with 2bit", "large"): {"cpp": 5.0},
        }
    ).rows
    assert (plain["C++ over Open MPI"], plain["NumPy over C++"]) == (0.25, 1.5)
    assert (coded["C++ over Open MPI"], coded["C++ over no codec"]) == ("", 2.5)
