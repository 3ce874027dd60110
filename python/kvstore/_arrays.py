"""Arrays and ids, in the forms that the extension takes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kvstore._errors import invalid
from kvstore._values import DTYPES, check_choice


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> Any: ...


NumPyArray: TypeAlias = NDArray[Any]
Array: TypeAlias = NumPyArray | SupportsDLPack
Arrays: TypeAlias = Array | Sequence[Array]
Ids: TypeAlias = Array | int | Sequence[int]


class Layout(NamedTuple):
    """Of a key's value. A table's shape is (0, dim)."""

    shape: tuple[int, ...]
    dtype: str

    def empty(self) -> NumPyArray:
        return np.empty(self.shape, numpy_dtype(self.dtype))

    def rows(self, ids_shape: tuple[int, ...]) -> "Layout":
        return Layout(ids_shape + self.shape[-1:], self.dtype)


def dtype_name(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return check_choice("the dtype", name, DTYPES)


def numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        raise invalid(
            f"NumPy has no {name}. Pass an array of another library, or import ml_dtypes."
        ) from None


def empty_arrays(layouts: Sequence[tuple[tuple[int, ...], str]]) -> list[NumPyArray]:
    """A new array for each shape and dtype."""
    try:
        return list(itertools.starmap(np.empty, layouts))
    except TypeError:
        # This way is slower, and says which dtype NumPy lacks.
        return [Layout(*layout).empty() for layout in layouts]
