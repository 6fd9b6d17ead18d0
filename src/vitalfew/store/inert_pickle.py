"""Reading a pickle as data. Nothing that it names is imported or called."""

import io
import pickle
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd


class PickledObject:
    """A placeholder for an object of a pickle. Its subclass has the name of the pickled class or function."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any) -> PickledObject:
        instance = super().__new__(cls)
        instance.args = args
        return instance

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def name(self) -> str:
        return type(self).__name__


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[PickledObject]:
        return type(name, (PickledObject,), {})


def load_inert(content: bytes) -> Any:
    """Return the pickle `content`, with a `PickledObject` in place of every instance of a class."""
    return _InertUnpickler(io.BytesIO(content)).load()


def decode_value(value: Any) -> Any:
    """Return `value` with NumPy, Arrow and pandas data rebuilt from their bytes. Other objects stay inert."""
    match value:
        case dict():
            return {key: decode_value(item) for key, item in value.items()}
        case list() | tuple():
            return [decode_value(item) for item in value]
        case PickledObject(name="encode", args=(str(text), "latin1")):
            return text.encode("latin1")
        case PickledObject(name="bytearray" | "bytes", args=(content, *_)):
            return decode_value(content)
        case PickledObject(name="bytearray" | "bytes"):
            return b""
        case PickledObject(name="scalar", args=(dtype, content)):
            return _decode_array(content, dtype, (), "C").item()
        case PickledObject(name="_frombuffer", args=(content, dtype, shape, order)):
            return _decode_array(content, dtype, shape, order)
        case PickledObject(name="_reconstruct", state=(_, shape, dtype, is_fortran, content)):
            return _decode_array(content, dtype, shape, "F" if is_fortran else "C")
        case PickledObject(name="ArrowStringArray"):
            return _decode_strings(value.state["_pa_array"])
        case PickledObject(name="_new_Index", args=(_, {"start": start, "stop": stop, "step": step})):
            return range(start, stop, step)
        case PickledObject(name="_new_Index", args=(_, {"data": labels})):
            return decode_value(labels).tolist()
        case PickledObject(name="DataFrame"):
            return _decode_table(*value.state["_mgr"].args[:2])
    return value


def _decode_array(content: Any, dtype: PickledObject, shape: Any, order: Any) -> np.ndarray:
    import numpy as np

    if isinstance(content, list):
        return np.fromiter(map(decode_value, content), object, len(content)).reshape(shape)
    # NumPy refuses to read objects from a buffer.
    byte_order, type_code = dtype.state[1], dtype.args[0]
    flat = np.frombuffer(bytes(decode_value(content)), f"{byte_order}{type_code}")
    return flat.reshape(shape, order=order).copy(order="K")


def _decode_strings(array: PickledObject) -> np.ndarray:
    import numpy as np
    import pyarrow as pa

    _, length, null_count, offset, buffers, *_ = array.args[0]
    buffers = [buffer and pa.py_buffer(bytes(decode_value(buffer.args[0]))) for buffer in buffers]
    strings = pa.Array.from_buffers(pa.large_string(), length, buffers, null_count, offset)
    strings.validate(full=True)
    return np.array(strings.to_pylist(), object)


def _decode_table(blocks: Any, axes: Any) -> pd.DataFrame:
    import numpy as np
    import pandas as pd

    (names, index), columns = decode_value(axes), dict[int, np.ndarray]()
    for block in blocks:
        values, placement = decode_value(block.args[0]), decode_value(block.args[1])
        positions = (
            range(len(names))[slice(*placement.args)] if isinstance(placement, PickledObject) else placement
        )
        columns.update(zip(positions, np.atleast_2d(values), strict=True))
    return pd.DataFrame({name: columns[i] for i, name in enumerate(names)}, index)
