"""Starts a job's processes one by one, as a cluster manager would, with no kvlaunch."""

import os
import socket
import subprocess
import time

# Generous, since only a failing test waits this long.
DEADLINE = 60


def reserve_port():
    """A socket whose port only a listener with SO_REUSEADDR can take."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Node:
    def __init__(self, command, variables, log):
        self._log = log
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("DMLC_", "PORT"))}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                env=inherited | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def log(self):
        return self._log.read_text()

    def await_log(self, text, count=1, seconds=DEADLINE):
        deadline = time.monotonic() + seconds
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if self.log.count(text) >= count:
                return
            assert not over, f"no {text!r} in:\n{self.log}"
            time.sleep(0.01)

    def wait(self, seconds=DEADLINE):
        return self.process.wait(seconds)


class Job:
    def __init__(self, build_dir, folder):
        self._build_dir = build_dir
        self._folder = folder
        self._port = reserve_port()
        self.nodes = {}
        self.variables = {
            "DMLC_NUM_WORKER": 2,
            "DMLC_NUM_SERVER": 2,
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": self._port.getsockname()[1],
        }

    def start(self, name, scenario="short", **variables):
        """`name` is "scheduler", "server 0", "worker 1" and so on."""
        role, _, rank = name.partition(" ")
        own = {"DMLC_ROLE": role} | ({f"DMLC_{role.upper()}_ID": rank} if rank else {})
        if role == "worker":
            command = [self._build_dir / "tests" / "bin" / "scenario", scenario]
        else:
            command = [self._build_dir / "bin" / "kvstored"]
        self.nodes[name] = Node(command, self.variables | own | variables, self._folder / name)
        return self.nodes[name]

    def start_the_rest(self, scenario="short"):
        names = ["scheduler"]
        for role in ("server", "worker"):
            names += [f"{role} {i}" for i in range(self.variables[f"DMLC_NUM_{role.upper()}"])]
        for name in names:
            if name not in self.nodes:
                self.start(name, scenario)

    def assert_succeeds(self, seconds=DEADLINE):
        for node in self.nodes.values():
            assert node.wait(seconds) == 0, node.log

    def clean_up(self):
        for node in self.nodes.values():
            node.process.kill()
            node.process.wait()
        self._port.close()
