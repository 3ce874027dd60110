"""Jobs of the `survivor` program, which a test disturbs while they run.

Its workers check their own results, so a job that succeeds was exact. See survivor/scenarios.h.
"""

import contextlib
import os
import random
import re
import signal
import time
from pathlib import Path

from nodes import DEADLINE, Job, wait_until

DETECTED = "Detected in "
REBUILT = "every shard has 2 copies again"
RECOVERED = "recovered the job from its nodes"


def balanced(servers):
    return f"the shards are balanced over {servers} server"


def random_moment():
    """Waits for up to a few steps."""
    time.sleep(random.uniform(0, 0.03))


def await_steps(node, prefix=""):
    """Returns the number of a step that began after this call."""
    step = rf"(?<![^\n]){re.escape(prefix)}step (\d+)\n"
    return int(node.await_match(f"{step}.*?{step}", after=node.mark())[2])


class SurvivorJob(Job):
    """Options in capitals are variables, and the others are arguments of `survivor`."""

    def __init__(self, build_dir, folder, scenario, workers=2, servers=2, **options):
        super().__init__(build_dir, folder)
        self.variables |= {"DMLC_NUM_WORKER": workers, "DMLC_NUM_SERVER": servers}
        self.variables |= {name: value for name, value in options.items() if name.isupper()}
        self.job_file = folder / "job"
        self._cues = folder / "cues"
        self.program = build_dir / "tests" / "bin" / "survivor"
        self.worker = [self.program, scenario, f"cues={self._cues}"]
        self.worker += [f"{name}={value}" for name, value in options.items() if name.islower()]
        self.service = [build_dir / "bin" / "kvstored"]
        # By a node's name, what to put in front of its command.
        self.wrappers = {}

    def command(self, name, scenario):
        own = self.worker if name.startswith("worker") else self.service
        return [*self.wrappers.get(name, []), *own]

    @property
    def scheduler(self):
        return self.nodes["scheduler"]

    @property
    def workers(self):
        return [node for name, node in self.nodes.items() if name.startswith("worker")]

    def begin(self):
        self.start_the_rest()
        self.await_steps()
        return self

    def await_steps(self):
        return min(map(await_steps, self.workers))

    def cue(self, line):
        with self._cues.open("a") as cues:
            cues.write(line + "\n")

    def kill(self, name):
        random_moment()
        node = self.nodes.pop(name)
        node.kill()
        return node

    def replace(self, name, **variables):
        """Kills a server, and returns once the next kill is safe."""
        mark = self.scheduler.mark()
        self.kill(name)
        self.start(name, **variables)
        self.scheduler.await_log(REBUILT, after=mark)

    def finish(self, deaths=None, seconds=DEADLINE):
        """Checks that training goes on and ends well, and how many servers were given up on."""
        self.await_steps()
        self.cue("stop")
        self.assert_succeeds(seconds)
        if deaths is not None:
            assert self.scheduler.log.count(DETECTED) == deaths

    def run(self):
        """For a scenario that ends by itself. Returns worker 0's log."""
        self.start_the_rest()
        self.assert_succeeds()
        return self.nodes["worker 0"].log

    def write_job_file(self, **changes):
        lines = [f"{name}={value}\n" for name, value in (self.variables | changes).items()]
        self.job_file.write_text("".join(x for x in lines if x.startswith(("DMLC_", "KVSTORE_"))))
        return self.job_file


def _parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


class LaunchedJob(SurvivorJob):
    """The same under kvlaunch, whose log holds those of all nodes."""

    def launch(self, flags):
        sizes = ["-n", self.variables["DMLC_NUM_WORKER"], "-s", self.variables["DMLC_NUM_SERVER"]]
        command = [self._build_dir / "bin" / "kvlaunch", *map(str, sizes), *flags]
        # These tests kill one node again and again, which is no crash loop.
        command += ["--max-restart-delay=0", "--job-file", self.job_file, *self.worker]
        self.nodes["kvlaunch"] = self.spawn("kvlaunch", command, self.variables)

    @property
    def scheduler(self):
        return self.nodes["kvlaunch"]

    def await_steps(self):
        ranks = range(self.variables["DMLC_NUM_WORKER"])
        return min(await_steps(self.scheduler, f"[worker {rank}] ") for rank in ranks)

    def _pid_of(self, name):
        variable = f"KVLAUNCH_NODE={name}".encode()
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                # The nodes are children of kvlaunch's second process.
                ours = _parent(_parent(pid)) == self.scheduler.process.pid
                if ours and variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    return int(pid)
        return None

    def kill(self, name):
        pid = wait_until(lambda: self._pid_of(name))
        random_moment()
        mark = self.scheduler.mark()
        os.kill(pid, signal.SIGKILL)
        self.scheduler.await_log(f"kvlaunch: {name} was killed", after=mark)

    def replace(self, name):
        mark = self.scheduler.mark()
        self.kill(name)
        # Nothing needs rebuilding if the dead server had only just joined.
        for sign in (f"({REBUILT}|the shards are balanced)", "has joined the running job"):
            self.scheduler.await_match(f"{DETECTED}.*{sign}", after=mark)
