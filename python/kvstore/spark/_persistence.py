"""Saves an estimator or a model where Spark can write, alone or in a Pipeline.

Format 1 is Spark's `metadata`, with the plain parameters and "kvstoreFormat", and `objects`:
Parquet rows of (piece, bytes) that join into a `torch.save` of the other parameters, by name.
"""

import json
from typing import Any

from pyspark.ml.param import Params
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter

from kvstore._errors import Error, ErrorCode, refused
from kvstore.spark._training import pack, unpack

_FORMAT = 1
_PIECE_BYTES = 16 << 20


class Writer(MLWriter):
    def __init__(self, instance: Params) -> None:
        super().__init__()
        self._instance = instance

    def saveImpl(self, path: str) -> None:
        instance, session = self._instance, self.sparkSession
        given = {p.name: instance.getOrDefault(p) for p in instance.params if instance.isSet(p)}
        plain = {name: value for name, value in given.items() if _is_plain(value)}
        packed = pack({name: value for name, value in given.items() if name not in plain})
        starts = range(0, len(packed), _PIECE_BYTES)
        pieces = [(i, bytearray(packed[at : at + _PIECE_BYTES])) for i, at in enumerate(starts)]
        rows = session.sparkContext.parallelize(pieces, len(pieces))
        session.createDataFrame(rows, "piece int, bytes binary").write.parquet(f"{path}/objects")
        extra = {"kvstoreFormat": _FORMAT, "kvstorePieces": len(pieces)}
        DefaultParamsWriter.saveMetadata(instance, path, session.sparkContext, extra, plain)


class Reader(MLReader[Any]):
    def __init__(self, kind: type[Params]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        session, name = self.sparkSession, f"kvstore.spark.{self._kind.__name__}"
        metadata = DefaultParamsReader.loadMetadata(path, session.sparkContext)
        if (found := (metadata["class"], metadata.get("kvstoreFormat"))) != (name, _FORMAT):
            raise refused(
                f"'{path}' holds a {found[0]} of format {found[1]}, and not a {name} of format "
                f"{_FORMAT}. Load it with its own class, or with the kvstore that saved it."
            )
        pieces = sorted(session.read.parquet(f"{path}/objects").collect())
        if len(pieces) != metadata["kvstorePieces"]:
            raise Error(
                ErrorCode.DATA_LOSS,
                f"'{path}/objects' has {len(pieces)} of its {metadata['kvstorePieces']} pieces. "
                "Copy the whole folder again.",
            )
        instance = self._kind()
        instance._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(instance, metadata)
        return instance._set(**unpack(b"".join(piece[1] for piece in pieces)))


def _is_plain(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False
