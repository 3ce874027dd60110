"""What a job consists of, wherever it runs."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path


class Role(Enum):
    SCHEDULER = "scheduler"
    SERVER = "server"
    WORKER = "worker"


RANK_VARIABLES = {Role.SERVER: "DMLC_SERVER_ID", Role.WORKER: "DMLC_WORKER_ID"}
# The roles that a cluster manager places, when the scheduler stays with the launcher.
PLACED_ROLES = (Role.SERVER, Role.WORKER)
TENSORBOARD_PORT = 6006
POLICY_VARIABLE = "KVSTORE_ON_WORKER_DEATH"
ATTEMPT_VARIABLE = "KVLAUNCH_ATTEMPT"


class WorkerPolicy(Enum):
    FAIL = "fail"
    WAIT = "wait"
    SHRINK = "shrink"


@dataclass(frozen=True)
class Recovery:
    on_worker_death: WorkerPolicy
    max_restarts: int
    max_restart_delay: int
    job_restarts: int


@dataclass(frozen=True)
class GpuRequest:
    per_worker: int
    # Numbers among the visible GPUs; None for all of them.
    pool: list[int] | None


@dataclass(frozen=True)
class Node:
    role: Role
    rank: int = 0

    def __str__(self) -> str:
        return self.role.value if self.role is Role.SCHEDULER else f"{self.role.value} {self.rank}"

    def rank_variable(self) -> dict[str, str]:
        return {RANK_VARIABLES[self.role]: str(self.rank)} if self.role in RANK_VARIABLES else {}


SCHEDULER = Node(Role.SCHEDULER)


@dataclass(frozen=True)
class Task:
    """What a back end gives the supervisor to run."""

    node: Node
    command: list[str]
    # The environment holds the secret, so it is never shown.
    environment: dict[str, str] = field(repr=False)
    # A line that the launcher prints about the node before the job starts.
    remark: str | None = None


@dataclass(frozen=True)
class Resources:
    """What one node asks of a cluster manager. Zero leaves the amount to the manager."""

    cores: int = 0
    memory_mib: int = 0
    gpus: int = 0


@dataclass(frozen=True)
class Group:
    """The nodes of one role."""

    size: int
    command: list[str]
    resources: Resources = Resources()
    variables: dict[str, str] = field(default_factory=dict)
    image: str | None = None


@dataclass(frozen=True)
class Job:
    # The user's name and a random end, fit for a DNS label.
    name: str
    # How often --job-restarts has started it anew.
    attempt: int
    groups: dict[Role, Group]
    recovery: Recovery
    gpus: GpuRequest | None
    job_file: Path | None
    log_file: Path | None
    # TensorBoard's command, if it is wanted.
    tensorboard: list[str] | None
    quicklinks: dict[str, str]
    # The secret, and what `--env NAME` copied. No command line, manifest or log may show them.
    private_variables: dict[str, str] = field(repr=False)

    def nodes(self, *roles: Role) -> list[Node]:
        return [
            Node(role, rank) for role in roles or Role for rank in range(self.groups[role].size)
        ]

    def variables(self, role: Role, scheduler_host: str, scheduler_port: int) -> dict[str, str]:
        """The variables of a node of `role`, except for its rank and the private ones."""
        return {
            # Python would hold its output back, since that goes to a pipe.
            "PYTHONUNBUFFERED": "1",
            **self.groups[role].variables,
            "DMLC_ROLE": role.value,
            "DMLC_NUM_WORKER": str(self.groups[Role.WORKER].size),
            "DMLC_NUM_SERVER": str(self.groups[Role.SERVER].size),
            "DMLC_PS_ROOT_URI": scheduler_host,
            "DMLC_PS_ROOT_PORT": str(scheduler_port),
            POLICY_VARIABLE: self.recovery.on_worker_death.value,
            ATTEMPT_VARIABLE: str(self.attempt),
        }
