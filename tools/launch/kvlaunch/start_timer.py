"""Bounds the wait for a cluster to place nodes, and reports meanwhile what is missing."""

import time
from collections.abc import Callable, Collection, Mapping

from kvlaunch.console import Console
from kvlaunch.errors import UNAVAILABLE, LaunchError
from kvlaunch.fleet import START_SECONDS
from kvlaunch.job import Node, Role

_FIRST_NOTICE_SECONDS = 5.0
_NOTICE_SECONDS = 30.0


class StartTimer:
    def __init__(self, seconds: int | None, console: Console) -> None:
        self._seconds = seconds or START_SECONDS
        self._console = console
        self._next_notice = 0.0

    def check(self, waiting_since: Mapping[Node, float], explain: Callable[[], str]) -> None:
        """`explain` gives the cluster's reason, if it has one."""
        now = time.monotonic()
        waited = now - min(waiting_since.values(), default=now)
        overdue = waited >= self._seconds
        if not overdue and (waited < _FIRST_NOTICE_SECONDS or now < self._next_notice):
            return
        self._next_notice = now + _NOTICE_SECONDS
        names, reason = name_nodes(waiting_since), explain().strip().rstrip(".")
        cause = f": {reason}." if reason else "."
        if not overdue:
            self._console.say(f"waiting for {names} to start{cause}")
            return
        raise LaunchError(
            f"{names} did not start in {self._seconds} s{cause} "
            "Ask for less, or raise --start-timeout.",
            UNAVAILABLE,
            [node for node, since in waiting_since.items() if now - since >= self._seconds],
        )


def name_nodes(nodes: Collection[Node]) -> str:
    """Lists them, as in "server 1 and workers 0, 2"."""
    parts = []
    for role in Role:
        ranks = sorted(node.rank for node in nodes if node.role is role)
        if len(ranks) > 8:
            parts.append(f"{len(ranks)} {role.value}s")
        elif len(ranks) > 1:
            parts.append(f"{role.value}s {', '.join(map(str, ranks))}")
        elif ranks:
            parts.append(str(Node(role, ranks[0])))
    return " and ".join(parts)
