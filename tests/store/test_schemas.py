"""The keys of every stored record are fixed, whatever the names of its attributes."""

import pkgutil
from dataclasses import dataclass, field, fields
from importlib import import_module
from typing import ClassVar

import pytest

import vitalfew
from vitalfew.utils.records import StoredRecord

# The keys that commit 06602c1 stored, with one record in each line.
RELEASED_KEYS = """
points attempts status error values texts seconds timeout ended
attempt columns added disagreement
known attempts earlier repeats notes
outputs frozen forced decisions loss doubts outlying retreats
method size loss standard_error contradicts change variability most
verdict headline keep frozen tolerance loss evidence warnings tested
retreats first_pair looks
rounds steps doubt format
radii weights trials survey_next outside since
choices merit hope longest rms
radius bad_steps trial ended_at
failure_regions scaling seed observed layout warnings doubts left_out sparse support steps
variable low high codes failed calls
spacing period phases
saved failed unchanged empty moved unasked warnings
run tolerance checked problems notes
"""


def find_subclasses(base):
    return [cls for child in base.__subclasses__() for cls in (child, *find_subclasses(child))]


@pytest.fixture(scope="module")
def record_types():
    for module in pkgutil.walk_packages(vitalfew.__path__, "vitalfew."):
        if module.name.split(".")[1] not in ("cli", "configs", "flows", "tasks"):
            import_module(module.name)
    subclasses = [cls for cls in find_subclasses(StoredRecord) if hasattr(cls, "SCHEMA")]
    return [cls for cls in subclasses if cls.__module__.startswith("vitalfew.")]


def test_released_keys_each_have_a_schema(record_types):
    for line in RELEASED_KEYS.strip().splitlines():
        assert any(set(line.split()) <= cls.SCHEMA.keys() for cls in record_types), line


def test_schemas_name_existing_attributes_once(record_types):
    for cls in record_types:
        attributes = list(cls.SCHEMA.values())
        assert len(attributes) == len(set(attributes)), cls
        assert set(attributes) <= {entry.name for entry in fields(cls)}, cls


@dataclass
class Checkpoint(StoredRecord):
    radius: float
    history: list = field(default_factory=list)

    SCHEMA: ClassVar = {"r": "radius", "past": "history"}


def test_document_uses_stored_keys_and_shares_no_list():
    checkpoint = Checkpoint(0.5, [Checkpoint(1.0)])
    document = checkpoint.to_document()
    checkpoint.history.clear()
    assert document == {"r": 0.5, "past": [{"r": 1.0, "past": []}]}


def test_missing_key_takes_default_and_unknown_key_is_ignored():
    assert Checkpoint.from_document({"r": 2.0, "radius": 9.0}) == Checkpoint(2.0, [])
