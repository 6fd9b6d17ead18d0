"""The errors and warnings that the techniques with a structured design share."""

from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.registry import get_default_technique
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError, format_list

# Noise is suspected where the mean and the smallest of over two total indices exceed these.
MAX_MEAN_TOTAL_INDEX = 0.75
MAX_SMALLEST_TOTAL_INDEX = 0.25


def build_design_error(technique: str, dataset: OutputDataset, reason: str) -> InputError:
    """Return the error for a design that `technique` cannot analyze, which suggests the default technique."""
    return InputError(
        f"{technique} cannot score {dataset.output}: {reason}. "
        f"The technique {get_default_technique().name} can use the same calls."
    )


def check_difference_counts(technique: str, dataset: OutputDataset, counts: Vector) -> None:
    """Raise `InputError` if a group has no difference between two successful calls, as it would score 0."""
    if names := [name for name, count in zip(dataset.group_names, counts, strict=True) if not count]:
        reason = f"failed calls invalidate every difference along {format_list(names)}"
        raise build_design_error(technique, dataset, reason)


def format_std_warnings(with_std: bool, count: int, min_count: int, noun: str) -> tuple[str, ...]:
    """Return a warning if a std is requested from a design with fewer than `min_count` replicates."""
    if with_std and count < min_count:
        return (f"Scored without std, for which the design needs {min_count} {noun}.",)
    return ()


def format_noise_warnings(total_indices: Vector) -> tuple[str, ...]:
    """Return a warning if all `total_indices` are large, since differences credit noise to every input."""
    if (
        len(total_indices) > 2
        and total_indices.mean() > MAX_MEAN_TOTAL_INDEX
        and total_indices.min() > MAX_SMALLEST_TOTAL_INDEX
    ):
        return (
            "Every input seems to decide most of the output, which is also how noise looks. "
            f"{get_default_technique().name} can tell the two apart from the same calls.",
        )
    return ()
