import pytest

from launching import Launcher


@pytest.fixture
def launcher(build_dir, tmp_path):
    launcher = Launcher(build_dir / "bin" / "kvlaunch", tmp_path)
    yield launcher
    launcher.clean_up()
