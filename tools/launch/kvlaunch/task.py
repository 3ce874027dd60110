"""What a back end gives the supervisor to run."""

from dataclasses import dataclass, field

from kvlaunch.job import Node


@dataclass(frozen=True)
class Task:
    node: Node
    command: list[str]
    # The environment holds the secret, so it is never shown.
    environment: dict[str, str] = field(repr=False)
    # A line that the launcher prints about the node before the job starts.
    remark: str | None = None
