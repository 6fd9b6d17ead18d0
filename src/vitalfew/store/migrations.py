"""Conversions of what earlier releases stored.

Stored files are never rewritten. These functions convert their contents as they are read, or recognize a
study that an earlier release ran, which then keeps that release's cache keys and so its evaluations.

There are two earlier releases: version 0.1.0, and commit 06602c1. Both wrote store format 1. The names of
keys, classes and attributes here are theirs, and never change. Quick commands import this module, so NumPy
and pandas are imported on use.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitalfew.data.requests import PointKey
from vitalfew.store.inert_pickle import PickledObject, decode_value, load_inert
from vitalfew.store.runs import Manifest, list_run_ids, read_manifest
from vitalfew.store.store import FORMAT_FILE, Store
from vitalfew.utils.errors import InputError, RunError
from vitalfew.utils.records import Document

if TYPE_CHECKING:
    from vitalfew.problem.variables import Variable
    from vitalfew.study.schema import Study
    from vitalfew.utils.arrays import Vector

# Format 1 has no replicate index. It displaced a replicate by this fraction of each range instead.
FORMAT_1_REPLICATE_OFFSET = 1e-7

# The positional fields of a pickled `Prepared`.
PREPARED_FIELDS = (
    "space outputs rows x values scaling failure_regions seed observed layout warnings doubts left_out "
    "sparse support steps"
)
OPTIMIZE_KEYS = ("maximize", "minimize", "match", "noise", "constraints", "total", "optimizer")
# By the class of one of SciPy's newer distributions: the equivalent family, and its name for each parameter.
DISTRIBUTION_FAMILIES = {
    "StandardNormal": ("norm", {}),
    "Normal": ("norm", {"mu": "loc", "sigma": "scale"}),
    "Binomial": ("binom", {"n": "n", "p": "p"}),
}


# Manifests


def was_run_without_rules(study: Study, store_directory: Path) -> bool:
    """Return whether version 0.1.0 ran `study`, and so sampled without its constraints on inputs."""
    if not (store_directory / FORMAT_FILE).exists():
        return False
    current = study.to_dict()
    return any(
        all(manifest["study"][key] == current[key] for key in ("variables", "budget", "seed", "optimize"))
        for manifest in _read_manifests(Store(store_directory))
        if "variable_order" not in manifest
    )


def was_run_in_format_1(study: Study, store: Store) -> bool:
    """Return whether a release of format 1 ran a study with the variables, outputs and goal of `study`."""
    current = study.to_dict("variables", "outputs", "optimize")
    return any(
        current.items() <= manifest["study"].items()
        for manifest in _read_manifests(store)
        if "store_format" not in manifest
    )


def recover_variable_tables(store: Store) -> list[Document]:
    """Return the `[variables]` of every run. Version 0.1.0 kept no index of their orders."""
    return [manifest["study"]["variables"] for manifest in _read_manifests(store)]


def recover_study_paths(store: Store, relative_path: str) -> dict[str, str]:
    """Return, by study name, the absolute path that the study file at `relative_path` had in each run.

    Version 0.1.0 kept no index of a study's names.
    """
    return {
        manifest["name"]: manifest["study_file"]
        for manifest in _read_manifests(store)
        if manifest["study_file_from_store"] == relative_path
    }


def _read_manifests(store: Store) -> Iterator[Manifest]:
    for run_id in list_run_ids(store):
        with suppress(RunError):
            yield read_manifest(store, run_id)


# Journals and artifacts


def migrate_cache_key(key: Sequence[Any], input_count: int) -> PointKey:
    """Return the stored `key` with a replicate index, which format 1 lacks."""
    return (*key, 0)[: input_count + 1]


def migrate_module_hashes(hashes: dict[str, str]) -> Document:
    """Return a dependency manifest for version 0.1.0, which recorded only the `hashes` of loaded modules."""
    return {"read": {f"file {name}": content_hash for name, content_hash in hashes.items()}}


def index_unrounded_keys(
    keys: Iterable[PointKey], variables: Sequence[Variable | None]
) -> dict[PointKey, PointKey]:
    """Return those of `keys` that have long decimals, as in version 0.1.0, by their rounded forms.

    `variables` has the variable at each position of a key, or None for a derived input.
    """
    import numpy as np

    continuous = {
        index: variable for index, variable in enumerate(variables) if variable and not variable.is_discrete
    }
    # A variable may have been categorical when a key was stored.
    numeric_keys = [key for key in keys if not any(isinstance(key[index], str) for index in continuous)]
    if not numeric_keys:
        return {}
    columns: list[Sequence[Any]] = list(zip(*numeric_keys, strict=True))
    for index, variable in continuous.items():
        columns[index] = variable.round_values(np.array(columns[index])).tolist()
    pairs = zip(zip(*columns, strict=True), numeric_keys, strict=True)
    return {rounded_key: key for rounded_key, key in pairs if rounded_key != key}


def find_overlong_values(values: Vector, rounded_values: Vector, max_width: int) -> Vector:
    """Return a mask of the `values` that version 0.1.0 wrote with more than `max_width` characters.

    Later versions evaluate `rounded_values`, so only a value that differs from those is affected.
    """
    import numpy as np

    is_overlong = np.zeros(len(values), bool)
    for index in np.flatnonzero(rounded_values != values):
        is_overlong[index] = len(repr(float(values[index]))) > max_width
    return is_overlong


def migrate_proposal_notes(notes: Document) -> Document:
    """Return a `proposal` artifact's notes in the current form.

    Version 0.1.0 recorded no code hash, and its table holds the points to evaluate, not the frozen values.
    """
    return notes if "code" in notes else notes | {"code": "0.1.0", "stores_points": True}


# Pickles of commit 06602c1


def migrate_pickle(path: Path) -> Document:
    """Return the pickled `Optimizer` or `Regressor` at `path` as the document that its `save` would write."""
    try:
        match load_inert(path.read_bytes()):
            case PickledObject(name="Optimizer", state=state):
                return _migrate_optimizer(state)
            case PickledObject(name="Regressor", state=state):
                return _migrate_regressor(state)
        reason = "it holds another object"
    except InputError:
        raise
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}"
    raise InputError(
        f"{path} is neither a file that `save` wrote nor a whole pickle of an Optimizer or a Regressor "
        f"({reason})."
    )


def _migrate_optimizer(state: dict[str, Any]) -> Document:
    from vitalfew.store.schemas import dump_table

    spec, tables = _get_fields(state["_spec"]), {}
    for key, attribute in (("calls", "_calls"), ("earlier", "_earlier")):
        tables[key] = {
            name: dump_table(decode_value(state[attribute].state[name])) for name in ("points", "outputs")
        }
    return {
        "type": "optimizer",
        "space": _migrate_space(state["_space"]),
        "optimize": {key: spec[key] for key in OPTIMIZE_KEYS},
        "held": decode_value(state["_held"]),
        "total": state["total"],
        "seed": state["seed"],
        "asked_count": state["_chosen"],
        "queued": dump_table(decode_value(state["_queued"])),
        "pending": dump_table(decode_value(state["_out"])),
        "strategy": decode_value(state["_memo"]),
        **tables,
    }


def _migrate_regressor(state: dict[str, Any]) -> Document:
    document = {"type": "regressor", "seed": state["seed"]}
    if "predictor_" not in state:
        return document
    prepared, states, specs, names = state["predictor_"].args[:4]
    fields = dict(zip(PREPARED_FIELDS.split(), decode_value(prepared.args), strict=True))
    regions = {name: [region.state for region in items] for name, items in fields["failure_regions"].items()}
    predictor = {
        "rows": fields | {"space": _migrate_space(fields["space"]), "failure_regions": decode_value(regions)},
        "surrogates": decode_value(states),
        "outputs": {name: _get_fields(spec) for name, spec in specs.items()},
        "names": decode_value(names),
        "calls": None,
    }
    return document | {"predictor": predictor, "outputs": state["outputs_"], "has_feature_names": True}


def _migrate_space(space: PickledObject) -> Document:
    variables, declarations = space.args
    specs, require = declarations.args
    return {
        "variables": [(variable.args[0], _migrate_variable(*variable.args)) for variable in variables],
        "declared": [(name, _migrate_variable(name, spec)) for name, spec in specs.items()],
        "require": list(require),
    }


def _get_fields(settings: PickledObject) -> dict[str, Any]:
    return decode_value(settings.state["__dict__"])


def _migrate_variable(name: str, spec: PickledObject) -> Document:
    fields = _get_fields(spec)
    keys = {key: fields[key] for key in spec.state["__pydantic_fields_set__"]}
    if isinstance(distribution := keys.get("distribution"), PickledObject):
        keys = {key: value for key, value in keys.items() if key != "distribution"} | _migrate_distribution(
            name, distribution
        )
    return keys


def _migrate_distribution(name: str, distribution: PickledObject) -> Document:
    """Return the keys of a saved variable that describe the pickled SciPy object `distribution`."""
    import numpy as np
    from scipy import stats

    state = distribution.state
    if "xk" in (generator := state["dist"].state if "dist" in state else state):
        values, masses = decode_value([generator["xk"], generator["pk"]])
        return {"tabulated": [values, np.cumsum(masses), [values[0], values[-1]], True]}
    if "dist" in state and isinstance(
        family := getattr(stats, str(generator.get("name")), None), stats.rv_continuous | stats.rv_discrete
    ):
        names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
        parameters = dict(zip(names, decode_value(state["args"]), strict=False)) | decode_value(state["kwds"])
        return {"distribution": {"name": family.name, **parameters}}
    if "_hbins" in generator:
        edges, probabilities = decode_value([generator["_hbins"], generator["_hcdf"]])
        return {"tabulated": [edges, probabilities, [edges[0], edges[-1]], False]}
    parameters = {
        key: np.asarray(value).item()
        for key, value in decode_value(state.get("_original_parameters", {})).items()
    }
    if distribution.name == "Uniform":
        return {
            "distribution": {
                "name": "uniform",
                "loc": parameters["a"],
                "scale": parameters["b"] - parameters["a"],
            }
        }
    if distribution.name in DISTRIBUTION_FAMILIES:
        family_name, parameter_names = DISTRIBUTION_FAMILIES[distribution.name]
        return {
            "distribution": {
                "name": family_name,
                **{parameter_names[key]: value for key, value in parameters.items()},
            }
        }
    raise InputError(
        f"Variable '{name}' has a {distribution.name}, which cannot be read without running code. If "
        "you trust the file, read it with pickle.load under the version that wrote it, and keep its `calls`."
    )
