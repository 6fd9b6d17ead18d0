"""The versions of the code and the libraries, which cache keys and manifests record."""

from functools import cache
from importlib import metadata
from pathlib import Path
from platform import python_version

from vitalfew.store.files import hash_bytes

LIBRARIES = ("vitalfew", "numpy", "scipy", "scikit-learn", "pandas", "pyarrow")


@cache
def get_versions() -> dict[str, str]:
    """Return every version that a stage's result may depend on. "code" covers edits between releases."""
    package_directory = Path(__file__).parents[1]
    files = sorted([*package_directory.rglob("*.py"), *package_directory.glob("report/templates/*")])
    code_hash = hash_bytes(b"".join(path.read_bytes() for path in files))[:16]
    library_versions = {name: metadata.version(name) for name in LIBRARIES}
    return library_versions | {"python": python_version(), "code": code_hash}
