"""A scheduler's or server's process: `Node` is the parent's handle, and the child runs `serve`."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import traceback

from kvstore._errors import Error, ErrorCode
from kvstore._plan import NodeId, Plan, Rendezvous, exit_status
from kvstore._store import run_service_role
from kvstore._updater import import_updaters
from kvstore._values import PlainOption

_EXIT_SECONDS = 2

# The child imports from where its parent does. Its arguments hold the secret, so they are on stdin.
_PROGRAM = """
import json, sys
arguments = json.load(sys.stdin)
sys.path[:] = arguments.pop("path")
from kvstore._cluster_node import serve
serve(**arguments)
"""


class Node:
    def __init__(self, plan: Plan, rendezvous: Rendezvous, node_id: NodeId) -> None:
        self.started_at = time.monotonic()
        self._id = node_id
        # The child writes its error here.
        self._report = os.memfd_create("kvstore-report")
        arguments = {
            "path": [os.fspath(entry) for entry in sys.path],
            "parent": os.getpid(),
            "report": self._report,
            "config": plan.variables(rendezvous, node_id),
            "modules": [] if node_id.role == "scheduler" else plan.modules,
            "plugins": [] if node_id.role == "scheduler" else plan.plugins,
        }
        with open(os.memfd_create("kvstore-arguments"), "w+") as file:
            json.dump(arguments, file)
            file.seek(0)
            # A session of its own spares it the Ctrl-C that is meant for a notebook's cell.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM],
                stdin=file,
                pass_fds=[self._report],
                start_new_session=True,
                env={"GLOG_minloglevel": "1", **os.environ},
            )

    def failure(self) -> Error:
        """Says why the process has exited."""
        report = os.pread(self._report, 1 << 20, 0)
        unreported = (ErrorCode.UNAVAILABLE, f"it exited with status {self.process.returncode}.")
        code, text = json.loads(report) if report else unreported
        return Error(code, f"the cluster's {self._id} failed: {text}")

    def await_exit(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._report)


def serve(
    parent: int, report: int, config: dict[str, PlainOption], modules: list[str], plugins: list[str]
) -> None:
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    try:
        run_service_role(updaters=import_updaters(modules), plugins=plugins, config=config)
    except Exception as error:
        if isinstance(error, Error):
            failure = (error.code, str(error))
        else:
            failure = (ErrorCode.ABORTED, traceback.format_exc())
        os.write(report, json.dumps(failure).encode())
        sys.exit(exit_status(error))


def _exit_with(parent: int) -> None:
    # This polls because PR_SET_PDEATHSIG fires when the starting thread ends, and because a pipe
    # would stay open in the parent's forks.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
