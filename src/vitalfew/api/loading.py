"""Loading a saved optimizer or regressor."""

from pathlib import Path

from vitalfew.api.optimizer import Optimizer
from vitalfew.prediction.regressor import Regressor
from vitalfew.store.archive import read_archive
from vitalfew.store.migrations import migrate_pickle
from vitalfew.utils.errors import InputError

ZIP_SIGNATURE = b"PK"


def load(path: str | Path) -> Optimizer | Regressor:
    """Read what `Optimizer.save` or `Regressor.save` wrote, or an older version's pickle of either.

    No code from the file is run.

    Parameters
    ----------
    path : str or Path

    Returns
    -------
    Optimizer or Regressor

    Examples
    --------
    >>> optimizer = vitalfew.Optimizer({"a": (0, 1)}, minimize="y", total=10)
    >>> optimizer.tell(optimizer.ask(), [1.5])
    >>> optimizer.save("optimizer.zip")
    >>> vitalfew.load("optimizer.zip")
    Optimizer: 1 of 10 calls told, 0 pending
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    with path.open("rb") as file:
        is_archive = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
    document = read_archive(path) if is_archive else migrate_pickle(path)
    return (Optimizer if document["type"] == "optimizer" else Regressor).from_document(document)
