"""The store's directory, its format version, its content-addressed artifacts and its cache entries."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from vitalfew.store.files import hash_bytes, hash_file, read_json, write_atomically, write_json
from vitalfew.utils.errors import InputError, RunError

if TYPE_CHECKING:
    import pandas as pd

STORE_FORMAT = 2
FORMAT_FILE = "format.json"
DEFAULT_DIRECTORY = ".vitalfew"
NOTES_KEY = b"vitalfew"

# A stage's result: a table, and JSON data that is stored in the Parquet file's metadata.
StoredTable = tuple["pd.DataFrame", dict[str, Any]]


class Artifact(TypedDict):
    # Relative to the store, so that the store can move.
    file: str
    sha256: str


class Store:
    """The store in `directory`. With `create`, a missing one is created."""

    def __init__(self, directory: str | Path, *, create: bool = False) -> None:
        self.directory = Path(directory).expanduser().absolute()
        marker = self.directory / FORMAT_FILE
        if create and not marker.exists():
            try:
                write_json(marker, {"format": STORE_FORMAT})
            except OSError as error:
                raise InputError(f"Cannot make a store in {self.directory}: {error.strerror}.") from None
        if not marker.exists():
            raise InputError(f"There is no store in {self.directory}. Name one with --store.")
        content = read_json(marker)
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise InputError(f'{marker} is damaged. For this version it reads {{"format": {STORE_FORMAT}}}.')
        if content["format"] > STORE_FORMAT:
            raise InputError(
                f"The store in {self.directory} has format {content['format']}, newer than the format "
                f"{STORE_FORMAT} that this vitalfew reads. Upgrade vitalfew."
            )

    def upgrade_format(self) -> None:
        """Mark the store with the current format before it gets a new record. Older records stay valid."""
        if read_json(marker := self.directory / FORMAT_FILE) != {"format": STORE_FORMAT}:
            write_json(marker, {"format": STORE_FORMAT})

    def get_path(self, artifact: Artifact) -> Path:
        return self.directory / artifact["file"]

    def is_intact(self, artifact: Artifact) -> bool:
        """Return whether the file of `artifact` exists and has its hash."""
        return hash_file(self.get_path(artifact)) == artifact["sha256"]

    def put_bytes(self, kind: str, suffix: str, content: bytes | memoryview) -> Artifact:
        """Store `content` under its hash in the directory `kind`, unless it is there already."""
        sha256 = hash_bytes(content)
        artifact = Artifact(file=f"artifacts/{kind}/{sha256[:24]}{suffix}", sha256=sha256)
        if not self.is_intact(artifact):
            write_atomically(self.get_path(artifact), content)
        return artifact

    def read_bytes(self, artifact: Artifact) -> bytes:
        path = self.get_path(artifact)
        content = path.read_bytes() if path.exists() else b""
        if hash_bytes(content) != artifact["sha256"]:
            raise RunError(f"{path} is damaged or missing. Running its study again rebuilds it.")
        return content

    def put_table(self, kind: str, table: StoredTable) -> Artifact:
        return self.put_bytes(kind, ".parquet", to_parquet(table))

    def read_table(self, artifact: Artifact) -> StoredTable:
        return from_parquet(self.read_bytes(artifact))

    def put_cache_entry(self, key: str, value: Any) -> None:
        """Store the JSON data `value` under `key`."""
        write_json(self.directory / "keys" / f"{key}.json", value)

    def get_cache_entry(self, key: str) -> Any:
        """Return the value stored under `key`, or None."""
        return read_json(self.directory / "keys" / f"{key}.json")


def to_parquet(stored_table: StoredTable) -> memoryview:
    """Serialize a table, with its metadata as JSON in the schema."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    frame, metadata = stored_table
    # A Parquet column has one type, so choices that mix words and numbers are stored as text.
    mixed_columns = [
        name for name, dtype in frame.dtypes.items() if dtype == "O" and len(set(map(type, frame[name]))) > 1
    ]
    table = pa.Table.from_pandas(
        frame.astype(dict.fromkeys(mixed_columns, "str")) if mixed_columns else frame
    )
    table = table.replace_schema_metadata(table.schema.metadata | {NOTES_KEY: json.dumps(metadata)})
    sink = pa.BufferOutputStream()
    dictionary_columns = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    pq.write_table(table, sink, use_dictionary=dictionary_columns)
    return memoryview(sink.getvalue())


def from_parquet(content: bytes | memoryview) -> StoredTable:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.ParquetFile(pa.BufferReader(content)).read()
    return table.to_pandas(), json.loads(table.schema.metadata[NOTES_KEY])
