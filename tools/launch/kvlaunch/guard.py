"""Splits the launcher in two, so that either half can clean up after the other's kill -9.

The process that the user started only passes signals on. Its child, which runs the job, has a
session of its own, where a signal to the user's process group does not reach.
"""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from kvlaunch import process_tree
from kvlaunch.errors import LaunchError

# How often to poll, since a line in a log or a process that freezes sends no signal.
TICK_SECONDS = 0.25


def stop_signals() -> set[signal.Signals]:
    signals = {signal.SIGINT, signal.SIGPIPE, signal.SIGQUIT, signal.SIGTERM}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signals.add(signal.SIGHUP)
    return signals


def run_guarded(body: Callable[[set[signal.Signals]], int]) -> tuple[int, bool]:
    """Runs `body(signals)` in a child that has SIGCHLD and the stop signals blocked.

    Returns its result, and whether a stop signal came, which may have been too late for it.
    """
    signals = {signal.SIGCHLD, *stop_signals()}
    # If our parent left SIGCHLD ignored, the kernel would discard exit statuses.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    # A shell can leave us children that are no part of the job, as with `> >(tee log)`.
    strangers = process_tree.descendants()
    process_tree.adopt_orphans()
    parent = os.getpid()
    child = os.fork()
    if child == 0:
        _run_child(lambda: body(signals), parent)

    code, interrupted = _pass_signals_until_exit(child, signals)
    if code >= 0:
        if not interrupted:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        return code, interrupted
    process_tree.kill_descendants(spared=strangers)
    raise LaunchError(
        f"its supervising process was killed by signal {-code}, so its nodes were stopped. "
        "If nobody killed it, check that the machine has enough memory.",
        128 - code,
    )


def wake() -> None:
    """Ends the main thread's wait for those signals."""
    os.kill(os.getpid(), signal.SIGCHLD)


def _run_child(body: Callable[[], int], parent: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        process_tree.adopt_orphans()
        process_tree.signal_when_orphaned(signal.SIGTERM, parent)
        status = body()
    except Exception:
        process_tree.kill_descendants()
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _pass_signals_until_exit(child: int, signals: set[signal.Signals]) -> tuple[int, bool]:
    interrupted = False
    while True:
        number = signal.sigwait(signals)
        if number != signal.SIGCHLD:
            interrupted = True
            os.kill(child, number)
            continue
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status), interrupted
