"""The commands that pip puts on the PATH. Each becomes the program of its name in kvstore's bin/.

They do not import kvstore, since NumPy would load its OpenBLAS, which takes address space for each
core and can hang under `ulimit -v`.
"""

import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def kvbench() -> NoReturn:
    _become(_find("kvbench"))


def kvctl() -> NoReturn:
    _become(_find("kvctl"))


def kvlaunch() -> NoReturn:
    # kvlaunch's own #! line would pick whichever python3 is on the PATH.
    _become(Path(sys.executable), _find("kvlaunch"))


def kvstored() -> NoReturn:
    _become(_find("kvstored"))


def _find(name: str) -> Path:
    package = importlib.util.find_spec("kvstore")
    # An editable installation has two folders: the sources, and what was built.
    for folder in (package and package.submodule_search_locations) or []:
        if (program := Path(folder, "bin", name)).exists():
            return program
    sys.exit(f"{name}: the kvstore package has no such program. Install libkvstore again.")


def _become(*command: Path) -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], [*map(str, command), *sys.argv[1:]])
