"""The error of a job that cannot start."""

from collections.abc import Collection

from kvlaunch.job import Node

# The statuses that a shell gives.
BAD_USAGE = 2
CANNOT_RUN = 126
NOT_FOUND = 127
# The cluster refuses the job, or has no room for it: EX_UNAVAILABLE of sysexits.h.
UNAVAILABLE = 69


class LaunchError(Exception):
    """Its message names the cause and the remedy."""

    def __init__(self, message: str, status: int = BAD_USAGE, nodes: Collection[Node] = ()) -> None:
        """If `nodes` are given, only they are affected, and a job that can spare them goes on."""
        super().__init__(message)
        self.status = status
        self.nodes = nodes
