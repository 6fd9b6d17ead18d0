"""`sample`, `score` and `assess`: screening from Python, with no flow and no store."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from secrets import randbelow
from types import EllipsisType
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike
from scipy.stats.distributions import rv_frozen

from vitalfew.problem.space import Space
from vitalfew.report.result import Result
from vitalfew.sensitivity.arguments import TableLike, align_tables, preprocess_table
from vitalfew.sensitivity.design import Design, build_design
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.sensitivity.registry import AUTO, CLASSIC
from vitalfew.sensitivity.scoring import Scorer
from vitalfew.sensitivity.technique import OptionValue
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.salib import read_salib
from vitalfew.utils.config import DEFAULT_SEED, compute_default_budget
from vitalfew.utils.errors import InputError

if TYPE_CHECKING:
    from vitalfew.api.assessment import Assessment

# A range, choices, the keys of the study file, or a SciPy distribution.
type VariableLike = ArrayLike | Mapping[str, object] | rv_frozen


def sample(
    variables: Mapping[str, VariableLike] | str | PathLike[str],
    budget: int | None = None,
    *,
    require: Sequence[str] = (),
    technique: str = AUTO,
    seed: int | None = DEFAULT_SEED,
    std: bool = True,
    **options: OptionValue,
) -> Design:
    """Choose at most `budget` points at which to call a black box.

    Parameters
    ----------
    variables : mapping or path
        By name, a ``(low, high)`` pair, a list of labels, a frozen SciPy distribution, or a dict with the
        keys of the study file. A path is read as a SALib parameter file.
    budget : int, optional
        The maximum number of calls. The default grows with the number of variables.
    require : sequence of str
        Inequalities and linear equalities among the inputs, such as ``"a + b <= 1"``, which every point
        satisfies.
    technique : str
        "auto", "classic", or one of the techniques that ``vitalfew score --help`` lists.
    seed : int or None
        None draws a fresh seed, which the design records.
    std : bool
        Whether the scores will get standard deviations and intervals, for which some designs need more calls.
    **options
        The technique's options.

    Returns
    -------
    Design
        Call the black box at each row of its `points`, and pass the outputs to `score` or `assess`.

    Examples
    --------
    >>> vitalfew.sample({"span": (8, 12), "chord": (1, 2), "metal": ["steel", "alu"]}, budget=30).points.shape
    (30, 3)
    """
    space = Space.from_mapping(
        read_salib(variables) if isinstance(variables, str | PathLike) else variables, require
    )
    budget = (
        compute_default_budget(len(space.varying)) if budget is None else validate_count("budget", budget)
    )
    return build_design(space, budget, technique, options, seed=resolve_seed(seed), std=std)


def score(
    x: Design | TableLike,
    y: TableLike,
    *,
    technique: str | None = None,
    seed: int | EllipsisType | None = ...,
    std: bool | None = None,
    groups: Mapping[str, Sequence[str]] | None = None,
    **options: OptionValue,
) -> Result:
    """Score the variables of a design, or the columns of a table, for each output in `y`.

    Parameters
    ----------
    x : Design, DataFrame, mapping of columns, or array of shape (rows, inputs)
    y : Series, DataFrame, mapping of columns, list of rows, or array of shape (rows,) or (rows, outputs)
        NaN or None marks a failed call. Two pandas objects are matched by index, and all else by position.
    technique, seed, std, **options : optional
        As in `sample`. The defaults are a design's own, and for a table those of `sample`.
    groups : mapping, optional
        By name, the columns of a table that are scored as one.

    Returns
    -------
    Result
        Its `scores` are variables by outputs, and sum to 1 for each output.

    Examples
    --------
    >>> design = vitalfew.sample({"a": (0, 1), "b": (0, 1), "c": (0, 1)}, budget=20)
    >>> y = 2 * design.points["a"] + design.points["b"]
    >>> vitalfew.score(design, y).scores["y"].round(2).to_dict()
    {'a': 0.8, 'b': 0.2, 'c': 0.0}
    """
    scorer, labels = _build_scorer(x, y, technique, seed, std, groups, options)
    return Result.from_scorer(scorer, labels)


def assess(
    x: Design | TableLike,
    y: TableLike,
    *,
    tolerance: float = 0.01,
    technique: str | None = None,
    seed: int | EllipsisType | None = ...,
    std: bool | None = None,
    groups: Mapping[str, Sequence[str]] | None = None,
    **options: OptionValue,
) -> "Assessment":  # noqa: UP037 - a signature must be readable without the import
    """Score the variables, and add error ratios, variability curves and a cross-validated verdict.

    Parameters
    ----------
    x, y, technique, seed, std, groups, **options
        As in `score`. The checks and the verdict use the default surrogate, whatever the technique.
    tolerance : float
        The fraction of each output's variance that freezing may lose.

    Returns
    -------
    Assessment

    Examples
    --------
    >>> x = numpy.random.default_rng(0).random((40, 3))
    >>> vitalfew.assess(x, x[:, 0] + x[:, 1] ** 2).selection.keep
    ['x1', 'x2']
    """
    from vitalfew.api.assessment import Assessment
    from vitalfew.study.schema import SelectionSpec

    spec = SelectionSpec.from_mapping({"tolerance": tolerance}, "assess")
    scorer, labels = _build_scorer(x, y, technique, seed, std, groups, options)
    return Assessment(scorer, spec, labels)


def _build_scorer(
    x: Design | TableLike,
    y: TableLike,
    technique: str | None,
    seed: int | EllipsisType | None,
    std: bool | None,
    groups: Mapping[str, Sequence[str]] | None,
    options: dict[str, OptionValue],
) -> tuple[Scorer, list[str] | None]:
    if not isinstance(x, Design):
        if not isinstance(groups, Mapping | None):
            raise InputError("Give groups as a mapping such as {'wing': ['span', 'chord']}.")
        table_seed = DEFAULT_SEED if seed is ... else resolve_seed(seed)
        dataset, labels = preprocess_table(x, y, groups or {}, table_seed, factors_only=True)
        return Scorer(dataset, technique or AUTO, options, std=std is not False), labels
    if groups:
        raise InputError("A design's groups are set on its variables: {'range': (0, 1), 'group': 'name'}.")
    uses_design_technique = technique in (None, x.technique) or (
        technique == CLASSIC and x.layout is not None
    )
    diagnostics = ParseDiagnostics()
    inputs, outputs = align_tables(x.points, y, diagnostics)
    if x.space.declarations.activation_conditions or x.space.declarations.derived:
        inputs = x.raw_points.loc[inputs.index] if x.layout else inputs[x.space.names]
    dataset = preprocess_dataset(
        x.space,
        inputs,
        outputs,
        seed=x.seed if seed is ... else resolve_seed(seed),
        is_observational=False,
        layout=x.layout if uses_design_technique else None,
        warnings=diagnostics.warnings,
    )
    scorer = Scorer(
        dataset,
        x.technique if uses_design_technique else str(technique),
        x.options | options if uses_design_technique else options,
        std=x.std if std is None else std,
        reason=x.reason if uses_design_technique else None,
    )
    return scorer, None


def resolve_seed(seed: int | None) -> int:
    """Return `seed` as an int, or a random seed if it is None."""
    return randbelow(2**31) if seed is None else validate_count("seed", seed)


def validate_count(name: str, value: int) -> int:
    """Return `value` as an int, or raise if the parameter `name` is not a nonnegative integer."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 0:
        raise InputError(f"{name} should be a whole number, 0 or more, not {value!r}.")
    return int(value)
