"""A scheduler or server with updaters written in Python: `python -m kvstore.serve MODULE`."""

import argparse
import signal
import sys
from typing import NoReturn

from kvstore import _core
from kvstore._errors import Error
from kvstore._restart_policy import BAD_SET_UP
from kvstore._updater import import_updaters, make_registry


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kvstore.serve",
        description="Runs the scheduler or a server of a kvstore job, as DMLC_ROLE says.",
    )
    parser.add_argument(
        "modules",
        nargs="*",
        metavar="MODULE",
        help="a module to import; each kvstore.Updater in it is served under its variable's name",
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        help="a shared library of updaters; may be repeated",
    )
    arguments = parser.parse_args()
    status_on_error = BAD_SET_UP
    try:
        registry = make_registry(import_updaters(arguments.modules), arguments.plugin)
        status_on_error = 1
        if not _core.run_service_role(registry, {}):
            _fail(
                BAD_SET_UP,
                "DMLC_ROLE must be scheduler or server; a worker is your own program. Set it.",
            )
    except Error as error:
        _fail(status_on_error, str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _fail(status: int, message: str) -> NoReturn:
    print(f"kvstore.serve: {message}", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    _main()
