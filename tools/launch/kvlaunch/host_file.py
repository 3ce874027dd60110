"""Reads the host files of launch.py, dmlc-submit and mpirun."""

import re
from dataclasses import dataclass
from pathlib import Path

from kvlaunch.errors import LaunchError

# No name starts with a dash, which ssh would take for an option.
_LINE = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?P<name>\w[\w.-]*)(?::(?P<port>\d{1,5}))?"
    r"(?:\s+slots\s*=\s*(?P<slots>0*[1-9]\d{0,4}))?(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.ASCII,
)


@dataclass(frozen=True)
class Host:
    name: str
    user: str | None = None
    port: int | None = None
    slots: int | None = None

    @property
    def login(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def read_hosts(path: Path) -> list[Host]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _refusal(path, f"cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise _refusal(path, "is not UTF-8 text. Save it as UTF-8.") from error
    hosts = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (entry := " ".join(line.partition("#")[0].split())):
            continue
        match = _LINE.fullmatch(entry)
        if not match or not 0 < int(match["port"] or 1) < 65536:
            raise _refusal(
                path,
                f"has {entry!a} on line {number}. "
                "Write one host to a line, as [USER@]HOST[:SSH_PORT] [slots=N], in UTF-8.",
            )
        port, slots = (int(match[name]) if match[name] else None for name in ("port", "slots"))
        hosts.append(Host(match["name"], match["user"], port, slots))
    if not hosts:
        raise _refusal(path, "names no host. Write one to a line.")
    return hosts


def _refusal(path: Path, complaint: str) -> LaunchError:
    return LaunchError(f"the host file '{path}' {complaint}")
