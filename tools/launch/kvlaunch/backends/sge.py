"""Starts the nodes as Grid Engine's array jobs, one for each role."""

import re
import time

from kvlaunch import programs, tool
from kvlaunch.agents.manager import Launch, Manager
from kvlaunch.agents.private_folder import PrivateFolder
from kvlaunch.errors import UNAVAILABLE, LaunchError
from kvlaunch.job import PLACED_ROLES, Node


class GridEngine(Manager):
    honours = (*Manager.honours, "launcher_arg", "queue", "resources", "sge_log_dir", "sge_pe")

    def __post_init__(self) -> None:
        self._folder = PrivateFolder(self.job)
        self._logs = (self.site.sge_log_dir or self._folder.path).absolute()
        self._queue = ["-q", self.site.queue] if self.site.queue else []

    def peers(self) -> list[str]:
        return tool.ask(["qconf", "-sel"]).split()

    def prepare(self) -> None:
        tool.require("qsub", "Launch from one of Grid Engine's submit hosts.")
        programs.check_commands(self.job, *PLACED_ROLES)
        self._check_slots()
        self._folder.create(self.scripts)
        try:
            self._logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LaunchError(
                f"cannot make '{self._logs}': {error.strerror}. Give --sge-log-dir another path."
            ) from error

    def launches(self, nodes: list[Node]) -> list[Launch]:
        role = nodes[0].role
        wish = self.job.groups[role].resources
        tasks = f"{nodes[0].rank + 1}-{nodes[-1].rank + 1}"
        # With -C, no line of the user's arguments is taken for an option.
        options = ["-N", self.job.name, "-t", tasks, "-sync", "y", "-r", "n", "-w", "e", "-C", ""]
        options += ["-S", "/bin/sh", "-cwd", "-j", "y", "-o", str(self._logs), *self._queue]
        if wish.cores > 1:
            options += ["-pe", self.site.sge_pe or "smp", str(wish.cores)]
        if wish.memory_mib:
            options += ["-l", f"mem_free={wish.memory_mib}M"]
        if wish.gpus:
            options += ["-l", f"gpu={wish.gpus}"]
        script = self._folder.prelude + self.scripts.agent(role, '"$((SGE_TASK_ID - 1))"')
        command = ["qsub", *options, *self.site.launcher_arg]
        return [Launch(f"qsub {role.value}s", nodes, command, script)]

    def agent_logs(self) -> list[str]:
        logs = sorted(self._logs.glob(f"{self.job.name}.*"))
        return [line for log in logs for line in log.read_text(errors="replace").splitlines()][-10:]

    def explain_wait(self) -> str:
        reasons = re.findall(
            r"^(?:scheduling info|error reason[ \d]*):\s*(.*)",
            tool.ask(["qstat", "-j", self.job.name]),
            re.MULTILINE,
        )
        return "; ".join(dict.fromkeys(reasons))

    def clean_up(self) -> None:
        tool.ask(["qdel", self.job.name])
        # A task that is on its way to a host still opens its log, wherever the folder was.
        deadline = time.monotonic() + tool.ANSWER_SECONDS
        while tool.ask(["qstat", "-j", self.job.name]):
            if time.monotonic() > deadline:
                tool.notify(f"some of the job is left. Run `qdel -f {self.job.name}`.")
                break
            time.sleep(0.2)
        self._folder.remove()

    def _check_slots(self) -> None:
        summary = tool.run(["qstat", "-g", "c", "-xml", *self._queue])
        total = sum(map(int, re.findall(r"<total>(\d+)</total>", summary)))
        groups = [self.job.groups[role] for role in PLACED_ROLES]
        needed = sum(group.size * (group.resources.cores or 1) for group in groups)
        if needed > total:
            raise LaunchError(
                f"the job cannot fit {self.site.queue or 'the queues'}: it needs {needed} slots, "
                f"and there are {total}. Ask for fewer cores or nodes, or for another --queue.",
                UNAVAILABLE,
            )
