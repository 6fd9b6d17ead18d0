"""The protocol of an algorithm that chooses points. It knows nothing of stores, workers or Prefect."""

from typing import Protocol, runtime_checkable

from vitalfew.data.dataset import Dataset, Points
from vitalfew.utils.records import Document


class Strategy(Protocol):
    def ask(self, dataset: Dataset, pending: Points, count: int, /) -> Points:
        """Return the next round of points: none if the strategy has finished or needs the pending results.

        Parameters
        ----------
        dataset : Dataset
            The finished evaluations, in the order of their requests. After a restart or an upgrade it may
            hold rounds that this object did not choose.
        pending : DataFrame
            The requested points that have no result yet. Its rows and those of `dataset` are labelled by
            request number, with negative numbers for the evaluations that preceded the loop.
        count : int
            The remaining budget, and so the maximum number of points to return.

        Returns
        -------
        DataFrame
            One column for each variable. The optional columns REPLICATE and ROLE override the first
            replicate and the loop's role.
        """


@runtime_checkable
class Checkpointable(Protocol):
    """A strategy with state that the dataset does not determine. The loop stores it with each round."""

    def get_state(self) -> Document:
        """Return the state as JSON data."""

    def set_state(self, state: Document, /) -> None:
        """Restore the last stored `state`, which another version may have written."""
