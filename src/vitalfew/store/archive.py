"""The file of a saved object: a ZIP archive of one JSON document and the NumPy arrays that it refers to."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from vitalfew.store.files import write_atomically
from vitalfew.utils.errors import InputError
from vitalfew.utils.records import Document

ARCHIVE_FORMAT = 1
DOCUMENT_NAME = "document.json"
# In the document, an object with only this key stands for the array in the member that it names.
ARRAY_KEY = "$array"


def write_archive(path: str | Path, document: Document) -> None:
    """Replace the file `path` atomically by `document`, which is JSON data with NumPy arrays and scalars."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def encode_value(value: Any) -> Any:
            if not isinstance(value, np.ndarray | np.generic):
                raise InputError(f"Cannot save {value!r}: it is not a number, a boolean or text.")
            if not value.ndim or value.dtype.kind not in "biuf":
                return value.tolist()
            name = f"{len(archive.namelist())}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, value, allow_pickle=False)
            return {ARRAY_KEY: name}

        text = json.dumps({"format": ARCHIVE_FORMAT, **document}, default=encode_value)
        archive.writestr(DOCUMENT_NAME, text)
    write_atomically(Path(path).expanduser(), buffer.getbuffer())


def read_archive(path: Path) -> Document:
    """Return the document that `write_archive` wrote to `path`."""
    try:
        with zipfile.ZipFile(path) as archive:

            def decode_value(value: dict[str, Any]) -> Any:
                if value.keys() != {ARRAY_KEY}:
                    return value
                return np.load(io.BytesIO(archive.read(value[ARRAY_KEY])), allow_pickle=False)

            document = json.loads(archive.read(DOCUMENT_NAME), object_hook=decode_value)
        stored_format = document["format"]
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not a file that `save` wrote: {error}.") from None
    if stored_format > ARCHIVE_FORMAT:
        raise InputError(
            f"{path} has format {stored_format}, newer than the format {ARCHIVE_FORMAT} that this vitalfew "
            "reads. Upgrade vitalfew."
        )
    return document
