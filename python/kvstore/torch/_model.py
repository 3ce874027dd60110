"""A model's state, by the names that it has in a store."""

from typing import Any

import torch
from torch import Tensor, nn

from kvstore._errors import invalid
from kvstore.torch._embedding import TableModule


class Model:
    """Names a module's keys. A shared tensor, such as a tied weight, has its first name."""

    def __init__(self, module: nn.Module, prefix: str) -> None:
        if not isinstance(module, nn.Module):
            raise invalid(f"the model is a {type(module).__name__}. Pass a torch.nn.Module.")
        # Whether a model is compiled must not change its keys.
        self.module: nn.Module = getattr(module, "_orig_mod", module)
        self._prefix = prefix

    def tables(self) -> dict[str, TableModule]:
        return {
            self._prefix + (name or "table"): module
            for name, module in self.module.named_modules()
            if isinstance(module, TableModule)
        }

    def parameters(self) -> dict[str, Tensor]:
        """A table's handle has the table's key."""
        handles = {table.handle: key for key, table in self.tables().items()}
        named: dict[str, Tensor] = {}
        for name, parameter in self.module.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise invalid(f"'{name}' has no shape yet. Run the model on a batch first.")
            named[handles.get(parameter, self._prefix + name)] = parameter
        return named

    def tensors(self) -> dict[str, Tensor]:
        """Parameters and persistent buffers, as of now: a module may replace its buffers."""
        tables = self.tables()
        named = {key: each for key, each in self.parameters().items() if key not in tables}
        persistent = self.module.state_dict(keep_vars=True)
        buffers = self.module.named_buffers()
        return named | {
            self._prefix + name: each
            for name, each in buffers
            if name in persistent and not _is_sparse(each)
        }

    def extra_state(self) -> dict[str, Any]:
        """For `load_state_dict`: sparse buffers, and what the modules' `get_extra_state` gives."""
        return {
            name: value
            for name, value in self.module.state_dict(keep_vars=True).items()
            if name.endswith("_extra_state") or _is_sparse(value)
        }


def _is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided
