"""Turns the parsed flags into a job and its site."""

import os
import re
import secrets
from argparse import Namespace
from collections.abc import Collection
from dataclasses import fields, replace

from kvlaunch import placeholders, programs
from kvlaunch.errors import LaunchError
from kvlaunch.host_file import read_hosts
from kvlaunch.job import (
    POLICY_VARIABLE,
    TENSORBOARD_PORT,
    GpuRequest,
    Group,
    Job,
    Recovery,
    Resources,
    Role,
    WorkerPolicy,
)
from kvlaunch.secret import SECRET, SECRET_FILE, secret_variables
from kvlaunch.site import Site

# With its random end, "-tensorboard" and a pod's index, a name stays within a DNS label.
_NAME_LENGTH = 32


def make_site(flags: Namespace, honoured: Collection[str]) -> Site:
    given = {field.name: getattr(flags, field.name) for field in fields(Site)}
    wanted = flags.hostfile and "hostfile" in honoured
    given["hostfile"] = read_hosts(flags.hostfile) if wanted else None
    return Site(**given)


def make_job(
    flags: Namespace, honoured: Collection[str], scheduler_in_image: bool, attempt: int
) -> Job:
    """Each call gives it a new name and, unless the user has chosen one, a new secret."""
    shared, private = _variables(flags.env)
    images = [flags.kube_worker_image or flags.image, flags.kube_server_image or flags.image]
    worker_image, server_image = images if "image" in honoured else (None, None)
    scheduler_image = server_image if scheduler_in_image else None
    paths = {"input_path": flags.input_path, "checkpoint_path": flags.checkpoint_path}
    # On a cluster the workers have another home folder, which only their program can find.
    if not worker_image and not (flags.sync_dst_dir and "sync_dst_dir" in honoured):
        paths = {name: path and os.path.expanduser(path) for name, path in paths.items()}
    command = _worker_command(flags, paths)

    def service(image: str | None) -> list[str]:
        return (
            command if flags.same_command else programs.kvstored_command(flags.plugin, bool(image))
        )

    gpus = flags.gpus_per_worker or (1 if flags.gpus else 0)
    wish = _resources(flags.worker_resources, flags.worker_cores, flags.worker_memory, gpus)
    workers = Group(
        flags.num_workers or 1, command, wish, shared | dict(flags.env_worker), worker_image
    )
    servers = Group(
        flags.num_servers or workers.size,
        _shell(flags.ps_launch_cmd, paths) if flags.ps_launch_cmd else service(server_image),
        _resources(flags.ps_resources, flags.server_cores, flags.server_memory, 0),
        shared | dict(flags.env_server),
        server_image,
    )
    # A scheduler needs no updaters, and those of an image are not on this machine.
    beside_image = server_image and not scheduler_image and not flags.same_command
    leader = programs.kvstored_command([], False) if beside_image else service(scheduler_image)
    scheduler = Group(1, leader, Resources(), shared, scheduler_image)
    policy = flags.on_worker_death or shared.get(POLICY_VARIABLE) or os.getenv(POLICY_VARIABLE, "")
    return Job(
        name=_unique_name(flags.name or ""),
        attempt=attempt,
        groups={Role.SCHEDULER: scheduler, Role.SERVER: servers, Role.WORKER: workers},
        recovery=Recovery(
            _worker_policy(policy.strip()),
            flags.max_restarts,
            flags.max_restart_delay,
            flags.job_restarts,
        ),
        gpus=GpuRequest(wish.gpus, flags.gpus) if wish.gpus else None,
        job_file=flags.job_file,
        log_file=flags.log_file,
        tensorboard=_tensorboard(paths["checkpoint_path"]) if flags.tensorboard else None,
        quicklinks=dict(flags.quicklink),
        private_variables=private | secret_variables(),
    )


def _worker_command(flags: Namespace, paths: placeholders.Paths) -> list[str]:
    if flags.worker_launch_cmd:
        return _shell(flags.worker_launch_cmd, paths)
    # Without the flag, such an argument is the program's own.
    given = {name: f"%{name}%" if path is None else path for name, path in paths.items()}
    return [placeholders.fill_word(word, given) for word in flags.command]


def _shell(line: str, paths: placeholders.Paths) -> list[str]:
    return ["sh", "-c", placeholders.fill_line(line, paths)]


def _variables(entries: list[tuple[str, str | None]]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the variables that were typed, and the copied ones, which may be passwords."""
    typed, copied = {}, {}
    for name, text in entries:
        if text is None and name not in os.environ:
            raise LaunchError(
                f"--env {name} names a variable that is not set. Export it, or write {name}=VALUE."
            )
        if text is None:
            copied[name] = os.environ[name]
        elif name in (SECRET, SECRET_FILE):
            raise LaunchError(
                f"a command line is no place for {name}. Export it, and drop that --env."
            )
        else:
            typed[name] = text
    return typed, copied


def _resources(
    listed: Resources | None, cores: int | None, mib: int | None, gpus: int
) -> Resources:
    single = {"cores": cores, "memory_mib": mib, "gpus": gpus}
    return replace(listed or Resources(), **{kind: n for kind, n in single.items() if n})


def _worker_policy(text: str) -> WorkerPolicy:
    try:
        return WorkerPolicy(text.lower() or WorkerPolicy.FAIL.value)
    except ValueError:
        raise LaunchError(
            f"{POLICY_VARIABLE} is '{text}'. Set it to fail, wait or shrink."
        ) from None


def _unique_name(wish: str) -> str:
    """Cleaning up goes by name, so no two runs share one."""
    words = "-".join(re.findall(r"[a-z0-9]+", wish.lower()))
    stem = words if words[:1].isalpha() else f"kvstore-{words}"
    return f"{stem[:_NAME_LENGTH].rstrip('-')}-{secrets.token_hex(4)}"


def _tensorboard(folder: str | None) -> list[str]:
    if not folder:
        raise LaunchError("--tensorboard needs a folder to show. Add --checkpoint_path.")
    return ["tensorboard", f"--logdir={folder}", "--bind_all", f"--port={TENSORBOARD_PORT}"]
