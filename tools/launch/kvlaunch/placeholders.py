"""Puts Submarine's %input_path% and %checkpoint_path% into commands."""

import re
import shlex
from collections.abc import Mapping

from kvlaunch.errors import LaunchError

_PLACEHOLDER = r"%(input_path|checkpoint_path)%"
Paths = Mapping[str, str | None]


def fill_word(word: str, paths: Paths) -> str:
    return re.sub(_PLACEHOLDER, lambda match: _path(match[1], paths), word)


def fill_line(line: str, paths: Paths) -> str:
    """Fills in a shell's line, quoting each path so that it stays text, inside quotes or not."""
    quote = ""

    def replace(match: re.Match[str]) -> str:
        nonlocal quote
        if match[1]:
            return f"{quote}{shlex.quote(_path(match[1], paths))}{quote}"
        mark = match[0]
        # In single quotes, a backslash escapes nothing.
        if quote == "'":
            quote = "" if mark.endswith("'") else quote
        elif mark in ("'", '"') and quote in ("", mark):
            quote = "" if quote else mark
        return mark

    return re.sub(rf"""{_PLACEHOLDER}|\\[\\'"]|['"]""", replace, line)


def _path(name: str, paths: Paths) -> str:
    if (path := paths[name]) is None:
        raise LaunchError(f"the command has %{name}%. Say what it is with --{name}.")
    return path
