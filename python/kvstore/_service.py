"""`run_service_role`, with which one program can play every role of a job."""

from collections.abc import Mapping, Sequence

from kvstore import _core
from kvstore._updater import Updater, make_registry
from kvstore._values import Config, Path, plain_options


def run_service_role(
    *,
    updaters: Mapping[str, Updater] | None = None,
    plugins: Sequence[Path] = (),
    config: Config | None = None,
) -> bool:
    """If DMLC_ROLE is "scheduler" or "server", plays that role until the job ends and returns True.

    Otherwise returns False at once. Raises `Error` if the job fails. The arguments are `create`'s.
    """
    return _core.run_service_role(make_registry(updaters, plugins), plain_options(config))
