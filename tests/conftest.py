from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--build-dir",
        type=Path,
        default=Path(__file__).parents[1] / "build" / "release",
        help="the CMake build folder to test, as --build-dir=DIR (default: build/release)",
    )


@pytest.fixture(scope="session")
def build_dir(request) -> Path:
    """Programs are in its bin/, test programs in tests/bin/ and libraries in lib/."""
    folder = request.config.getoption("--build-dir").resolve()
    if not (folder / "CMakeCache.txt").exists():
        pytest.exit(f"{folder} holds no build. Run scripts/test, or pass --build-dir=DIR.")
    return folder
