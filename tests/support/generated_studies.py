"""Small random studies with their true functions, and edits of the study, the model and its data."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from hypothesis import strategies as st

# By kind: the variable's keys, and an expression that maps its value `{}` to about [0, 1].
VARIABLE_KINDS = {
    "range": ({"range": [-2.0, 3.0]}, "({} + 2) / 5"),
    "log": ({"range": [1e-9, 1e-3], "log": True}, "(math.log10({}) + 9) / 6"),
    "integer": ({"range": [1, 9], "integer": True}, "({} - 1) / 8"),
    "step": ({"range": [0.0, 50.0], "step": 2.5}, "{} / 50"),
    "values": ({"values": [1, 2, 4, 8]}, "math.log2({}) / 3"),
    "words": ({"choices": ["steel", "alu", "ti"]}, "['steel', 'alu', 'ti'].index({}) / 2"),
    "boolean": ({"choices": [False, True]}, "float({})"),
    "numbers": ({"choices": [2, 4, 8]}, "({} - 2) / 6"),
    "normal": ({"distribution": {"name": "norm", "loc": 10, "scale": 2}, "range": [5, 15]}, "({} - 5) / 10"),
    "array": ({"range": [0.0, 1.0], "size": 2}, "(2 * {0}[0] + {0}[1]) / 3"),
    "condition": ({"range": [0.0, 4.0], "role": "condition"}, "{} / 4"),
}
ORDERED_KINDS = ("range", "integer", "step", "normal")
NOISE_STD = {"none": 0.0, "slight": 1e-5, "normal": 0.02, "counts": 0.02, "regional": 0.02}
FAILURES = {
    "none": "pass",
    "raise": "raise ValueError('diverged')",
    "nan": "return None",
    "sentinel": "sentinel = -999",
}
# How the model reads its offset, which is 0 at first. One file serves each level of the last variable.
DATA_READERS = {
    "source": "OFFSETS[level]",
    "json": "json.loads(open(f'offset-{level}.json').read())",
    "parquet": "read_parquet(f'offset-{level}.parquet')",
    "environment": "json.loads(os.environ['MODEL_OFFSETS'])[level]",
    # Compiled code reads a file outside the study's directory, which no tracer sees.
    "unseen": "read_unseen()[level]",
}
LEVEL_COUNT = 3
MODEL = """\
# Revision {comment}
import ctypes, json, math, os, random

OFFSETS = {offsets}


def read_parquet(path):
    import pyarrow.parquet

    return pyarrow.parquet.read_table(path)["offset"][0].as_py()


def read_unseen():
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(100)
    descriptor = libc.open(bytes([46, 46, 47]) + b"offsets", 0)
    libc.read(descriptor, buffer, 99), libc.close(descriptor)
    return json.loads(buffer.value)


def compute(read_offset, draw_noise, {arguments}):
    u, sentinel = [{coordinates}], None
    if u[0] > 0.85:
        {failure}
    level = {level}
    offset = read_offset(level)
    y = 5 + offset + sum(c * (v - t) ** 2 for v, (c, t) in zip(u, {bowl}))
    g = 1 + offset + sum(w * v for v, w in zip(u, {weights})) + 0.2 * u[0] * u[1]
    h = 3 + sum((v - 0.9) ** 2 for v in u)
    outputs = {{"y": y + draw_noise(u), "g": g + draw_noise(u), "h": h}}
    return dict.fromkeys(outputs, sentinel) if sentinel else outputs


def build_noise(seed):
    rng, kind, std = random.Random(seed), {noise!r}, {noise_std}
    if kind == "counts":
        return lambda u: std * (rng.binomialvariate(4, 0.5) - 2)
    return lambda u: rng.gauss(0, std) * (kind != "regional" or u[0] < 0.45)


def simulate({arguments}):
    with open("calls.log", "a") as log:
        seed = log.tell()
        log.write(".")
    return compute(lambda level: {data_reader}, build_noise(seed), {arguments})
"""


def format_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value)


@dataclass(frozen=True)
class GeneratedStudy:
    kinds: tuple[str, ...]
    bowl: tuple[tuple[float, float], ...]
    weights: tuple[float, ...]
    noise: str = "none"
    failure: str = "none"
    data_reader: str = "source"
    goal: str = "none"
    has_total: bool = True
    optimizer: str = "auto"
    has_rule: bool = False
    has_version: bool = False
    workers: int = 1
    # What edits change. None is a feature that the study lacks.
    derived_factor: float | None = None
    when_share: float | None = None
    limit_share: float = 0.5
    is_narrowed: bool = False
    has_dropped_choice: bool = False
    extra_calls: int = 0
    seed: int = 0
    comment: int = 0
    offsets: tuple[float, ...] = field(default=(0.0,) * LEVEL_COUNT)

    @property
    def names(self):
        return [f"v{i}" for i in range(len(self.kinds))]

    @property
    def variables(self):
        variables = {
            name: dict(VARIABLE_KINDS[kind][0]) for name, kind in zip(self.names, self.kinds, strict=True)
        }
        low, high = variables["v0"]["range"]
        if self.is_narrowed:
            variables["v0"]["range"] = [low, low + (high - low) * 3 // 4]
        if self.has_dropped_choice and self.kinds[-1] in ("words", "numbers"):
            variables[self.names[-1]]["choices"] = variables[self.names[-1]]["choices"][:2]
        if self.when_share is not None:
            variables["switched"] = {"range": [0.0, 1.0], "when": f"v0 > {self.when_threshold}"}
        if self.derived_factor is not None:
            variables["derived"] = {"expression": f"{self.derived_factor} * (v0 - {low}) / {high - low}"}
        return variables

    @property
    def when_threshold(self):
        low, high = VARIABLE_KINDS[self.kinds[0]][0]["range"]
        return low + (high - low) * self.when_share

    @property
    def rules(self):
        """The first two variables are not both near their upper ends."""
        terms = [
            VARIABLE_KINDS[kind][1].format(name)
            for name, kind in zip(self.names, self.kinds[:2], strict=False)
        ]
        is_arithmetic = self.kinds[1] in (*ORDERED_KINDS, "numbers")
        return [f"{terms[0]} + {terms[1]} <= 1.5"] if self.has_rule and is_arithmetic else []

    @property
    def limit(self):
        return round(1 + self.limit_share * sum(self.weights), 3)

    @property
    def optimizer_keys(self):
        """As `Optimizer` and [optimize] both take them."""
        keys = {
            "minimize": {"minimize": "y"},
            "inequality": {"minimize": "y", "constraints": [f"g >= {self.limit}"]},
            "composed": {"maximize": "h / y", "constraints": [f"0 <= {self.limit} / g < 1", "h <= 9"]},
            "equality": {"minimize": "y", "constraints": [f"g == {self.limit}"]},
            "front": {"minimize": ["y", "h"], "constraints": [f"g >= {self.limit}"]},
            "match": {"match": {"y": 5.2, "h": 3.5}, "constraints": [f"g >= {self.limit}"]},
        }[self.goal]
        keys["total" if self.has_total else "budget"] = (24 if self.has_total else 12) + self.extra_calls
        return keys | {"optimizer": "auto" if self.goal == "front" else self.optimizer}

    def compute_violation(self, outputs):
        """How far true outputs are from meeting the constraint on g."""
        if self.goal == "equality":
            return abs(outputs["g"] - self.limit) - 1e-4 * self.limit
        return -math.inf if self.goal == "minimize" else self.limit - outputs["g"]

    @cached_property
    def model_source(self):
        extras = [name for name in self.variables if name not in self.names]
        coordinates = [
            VARIABLE_KINDS[kind][1].format(name) for name, kind in zip(self.names, self.kinds, strict=True)
        ]
        is_choice = "choices" in VARIABLE_KINDS[self.kinds[-1]][0]
        return MODEL.format(
            comment=self.comment,
            offsets=list(self.offsets) if self.data_reader == "source" else None,
            arguments=", ".join(self.variables),
            coordinates=", ".join(coordinates + extras),
            failure=FAILURES[self.failure],
            level=f"round(2 * {coordinates[-1]} + 0.1)" if is_choice else 0,
            bowl=[*self.bowl, *[(0.7, 0.2)] * len(extras)],
            weights=self.weights,
            noise=self.noise,
            noise_std=NOISE_STD[self.noise],
            data_reader=DATA_READERS[self.data_reader],
        )

    @cached_property
    def _namespace(self):
        exec(self.model_source, namespace := {})
        return namespace

    def evaluate(self, point, noise_seed=None):
        """The present model's outputs, without noise unless a seed is given. None where it fails."""
        arguments = {
            name: point[name] if name in point else np.array([point[f"{name}[{i}]"] for i in (0, 1)])
            for name in self.variables
        }
        draw_noise = (lambda u: 0) if noise_seed is None else self._namespace["build_noise"](noise_seed)
        try:
            return self._namespace["compute"](self.offsets.__getitem__, draw_noise, **arguments)
        except ValueError:
            return None

    def write(self, directory, monkeypatch):
        """Write the files that differ, as an editor would, and return the study file's path."""
        top = {"name": "generated", "seed": self.seed, "require": self.rules}
        if self.goal == "none" or not self.has_total:
            top["budget"] = 24 + self.extra_calls
        blackbox = {"python": "model.py:simulate", "workers": self.workers, "stop_after_failures": 20}
        sections = {
            "variables": self.variables,
            "blackbox": blackbox | ({"version": 1} if self.has_version else {}),
        }
        if self.goal != "none":
            sections["optimize"] = self.optimizer_keys
        lines = [f"{key} = {format_toml(value)}" for key, value in top.items()]
        for name, keys in sections.items():
            lines += [f"[{name}]", *(f"{key} = {format_toml(value)}" for key, value in keys.items())]
        files = {"study.toml": "\n".join(lines).encode(), "model.py": self.model_source.encode()}
        if self.data_reader == "json":
            files |= {
                f"offset-{i}.json": json.dumps(offset).encode() for i, offset in enumerate(self.offsets)
            }
        elif self.data_reader == "parquet":
            tables = [pd.DataFrame({"offset": [offset]}) for offset in self.offsets]
            files |= {f"offset-{i}.parquet": table.to_parquet() for i, table in enumerate(tables)}
        elif self.data_reader == "unseen":
            files["../offsets"] = json.dumps(self.offsets).encode()
        monkeypatch.setenv(
            "MODEL_OFFSETS", json.dumps(self.offsets if self.data_reader == "environment" else [])
        )
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            if not (path := directory / name).exists() or path.read_bytes() != content:
                path.write_bytes(content)
        return directory / "study.toml"


@st.composite
def draw_study(draw):
    other_kinds = st.lists(st.sampled_from(list(VARIABLE_KINDS)), min_size=1, max_size=3)
    kinds = (draw(st.sampled_from(ORDERED_KINDS)), *draw(other_kinds))
    curvatures, centers = st.sampled_from([0.0, 0.3, 1.0, 2.0]), st.sampled_from([-0.2, 0.1, 0.37, 0.5, 0.95])
    noise = draw(st.sampled_from(["none", "none", *NOISE_STD]))
    goals = [
        "none",
        "minimize",
        "inequality",
        "composed",
        "front",
        "match",
        *["equality"] * (noise == "none"),
    ]
    return GeneratedStudy(
        kinds,
        ((1.0, draw(centers)), *((draw(curvatures), draw(centers)) for _ in kinds[1:])),
        (1.0, *(draw(st.sampled_from([0.0, 0.5, 1.0])) for _ in kinds[1:])),
        noise=noise,
        failure=draw(st.sampled_from(["none", *FAILURES])),
        data_reader=draw(st.sampled_from(list(DATA_READERS))),
        goal=draw(st.sampled_from(goals)),
        has_total=draw(st.booleans()),
        optimizer=draw(st.sampled_from(["auto", "auto", "auto", "cobyqa", "evolution", "optuna"])),
        has_rule=draw(st.booleans()),
        has_version=draw(st.sampled_from([False, False, True])),
        workers=draw(st.sampled_from([1, 1, 2])),
        derived_factor=draw(st.sampled_from([None, 1.0])),
        when_share=draw(st.sampled_from([None, None, 0.6])),
        seed=draw(st.integers(0, 999)),
    )


def _shift_offset(study, level):
    """An unseen change shows only in a run that adds calls, so it comes with a larger budget."""
    offsets = [offset + 0.6 * (i == level) for i, offset in enumerate(study.offsets)]
    extra_calls = study.extra_calls + 10 * (study.data_reader == "unseen")
    return replace(study, offsets=tuple(offsets), extra_calls=extra_calls)


EDITS = {
    "first offset": lambda study: _shift_offset(study, 0),
    "last offset": lambda study: _shift_offset(study, LEVEL_COUNT - 1),
    "derived input": lambda study: replace(
        study, derived_factor=study.derived_factor and study.derived_factor / 2
    ),
    "when": lambda study: replace(study, when_share=study.when_share and study.when_share / 3),
    "limit": lambda study: replace(study, limit_share=study.limit_share + 0.15),
    "range": lambda study: replace(study, is_narrowed=not study.is_narrowed),
    "choices": lambda study: replace(study, has_dropped_choice=not study.has_dropped_choice),
    "rule": lambda study: replace(study, has_rule=not study.has_rule),
    "budget": lambda study: replace(study, extra_calls=study.extra_calls + 8),
    "seed": lambda study: replace(study, seed=study.seed + 1),
    "comment": lambda study: replace(study, comment=study.comment + 1),
}
# Each run follows one or two edits, or a return to the first study with the present model.
edit_sequences = st.lists(
    st.lists(st.sampled_from([*EDITS, "first offset", "first study"]), min_size=1, max_size=2),
    min_size=1,
    max_size=3,
)


def apply_edits(study, first_study, names):
    for name in names:
        kept = {"offsets": study.offsets, "comment": study.comment}
        study = replace(first_study, **kept) if name == "first study" else EDITS[name](study)
    return study
