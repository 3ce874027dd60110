"""Asks NVIDIA's driver how many GPUs a process would see."""

import contextlib
import ctypes
import os
import select
import signal
from typing import NoReturn

from kvlaunch import process_tree

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"

# Waking a machine's idle GPUs can take seconds for each.
_DEADLINE_SECONDS = 60.0
_ERROR_NO_DEVICE = 100


class DriverError(Exception):
    """Its message says why no GPU can be used."""


def count_gpus(visible: str | None) -> int:
    """The count under that value of CUDA_VISIBLE_DEVICES, or else under the inherited one."""
    # A child asks, since a driver can hang or crash, and CUDA does not survive our later forks.
    parent = os.getpid()
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        _run_child(visible, writer, parent)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        if not select.select([pipe], [], [], _DEADLINE_SECONDS)[0]:
            # We do not wait for it, since it may be stuck in the kernel.
            process_tree.send([child], signal.SIGKILL)
            raise DriverError(f"the NVIDIA driver did not answer within {_DEADLINE_SECONDS:g} s")
        answer = os.fsdecode(pipe.read(select.PIPE_BUF))
    with contextlib.suppress(ChildProcessError):  # Our parent may have left SIGCHLD ignored.
        os.waitpid(child, 0)
    if not answer.isdecimal():
        raise DriverError(answer or "the NVIDIA driver crashed when asked")
    return int(answer)


def _run_child(visible: str | None, writer: int, parent: int) -> NoReturn:
    try:
        process_tree.signal_when_orphaned(signal.SIGKILL, parent)
        if visible is not None:
            os.environ[VISIBLE_VARIABLE] = visible
        os.write(writer, os.fsencode(_ask()))
    finally:
        os._exit(0)


def _ask() -> str:
    """The count, or why there is none."""
    count = ctypes.c_int(0)
    name = ctypes.c_char_p()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
        if status in (0, _ERROR_NO_DEVICE):
            return str(count.value)
        driver.cuGetErrorName(status, ctypes.byref(name))
    except (OSError, AttributeError) as error:
        return f"the NVIDIA driver cannot be loaded ({error})"
    detail = f" ({os.fsdecode(name.value)})" if name.value else ""
    return f"the NVIDIA driver fails with error {status}{detail}"
