"""Gives a model trained weights and tables, for inference."""

import json
import os
import pathlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from kvstore import Error, ErrorCode, KVStore, Reader, create
from kvstore._errors import invalid
from kvstore._values import Path
from kvstore.torch._embedding import Binding, TableModule
from kvstore.torch._model import Model
from kvstore.torch._tensors import as_real, in_batches

Shapes = dict[str, tuple[int, ...]]


def load_weights(model: nn.Module, source: Path | Reader, *, prefix: str = "") -> None:
    """Overwrites the model's parameters and buffers, and has its tables' modules read `source`.

    Args:
        source: The file that `kvctl checkpoint export` wrote, which needs the safetensors package
            and no cluster; its tables are copied into this process. Or a reader of a running job,
            whose tables are then read live.
        prefix: As it was given to `DistributedOptimizer`.
    """
    named = Model(model, prefix)
    if isinstance(source, Reader):
        _from_reader(named, source)
    else:
        _from_export(named, pathlib.Path(source).expanduser())


def _from_reader(model: Model, reader: Reader) -> None:
    keys = {key.name: key for key in reader.keys()}  # noqa: SIM118
    tensors, tables = model.tensors(), model.tables()
    _check_fits(tensors, tables, "the job", {name: key.shape for name, key in keys.items()})
    for batch in in_batches(tensors):
        stored = [
            torch.empty(keys[key].shape, dtype=getattr(torch, keys[key].dtype)) for key in batch
        ]
        pulls = [
            reader.pull(key, out, async_op=True) for key, out in zip(batch, stored, strict=True)
        ]
        for real, pull in zip(batch.values(), pulls, strict=True):
            real.copy_(pull.wait())
    for key, table in tables.items():
        table._binding = Binding(reader, key, getattr(torch, keys[key].dtype))


def _from_export(model: Model, path: pathlib.Path) -> None:
    with _open(path) as export:
        tables = json.loads((export.metadata() or {}).get("kvstore", "{}")).get("tables", {})
        shapes = {name: tuple(export.get_slice(name).get_shape()) for name in export.keys()}  # noqa: SIM118
        shapes |= {name: (0, table["dim"]) for name, table in tables.items()}
        tensors, modules = model.tensors(), model.tables()
        _check_fits(tensors, modules, f"'{path}'", shapes)
        store = create("local")
        bindings = {}
        for key, module in modules.items():
            files = [path.parent / file["path"] for file in tables[key]["files"]]
            bindings[module] = _copy_table(store, key, tables[key], files or [path])
        for key, tensor in tensors.items():
            as_real(tensor).copy_(export.get_tensor(key))
    for module, binding in bindings.items():
        module._binding = binding


def _copy_table(store: KVStore, key: str, saved: Any, files: Iterable[pathlib.Path]) -> Binding:
    # With the saved options, an id without a row reads as it did in training.
    options = {name: saved[name] for name in ("dim", "dtype", "init", "scale", "seed")}
    table = store.table(key, **options, optimizer="assign")
    for file in files:
        with _open(file) as part:
            ids, vectors = part.get_tensor(f"{key}/ids"), part.get_tensor(f"{key}/vectors")
            table.push(ids, vectors, async_op=True).wait()
    return Binding(store, key, getattr(torch, saved["dtype"]))


def _open(path: pathlib.Path) -> Any:
    import safetensors

    remedy = "Pass what `kvctl checkpoint export CHECKPOINT FILE` wrote, with its folder of tables."
    if not path.is_file():
        raise Error(ErrorCode.NOT_FOUND, f"'{path}' is no file. {remedy}")
    try:
        return safetensors.safe_open(os.fspath(path), "pt")
    except safetensors.SafetensorError as error:
        raise Error(ErrorCode.DATA_LOSS, f"'{path}' is damaged ({error}). {remedy}") from error


def _check_fits(
    tensors: dict[str, torch.Tensor], tables: dict[str, TableModule], source: str, found: Shapes
) -> None:
    wanted: Shapes = {key: tuple(as_real(each).shape) for key, each in tensors.items()}
    wanted |= {key: (0, table.embedding_dim) for key, table in tables.items()}
    remedy = "Build the model, and give the prefix, as in training."
    for key, shape in wanted.items():
        if key not in found:
            raise Error(ErrorCode.NOT_FOUND, f"{source} has no '{key}'. {remedy}")
        if found[key] != shape:
            raise invalid(
                f"'{key}' is {shape} in the model, but {found[key]} in {source}. {remedy}"
            )
