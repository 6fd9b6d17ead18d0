"""The stored form of a predictor in a saved regressor. Its keys are fixed, whatever the classes' names."""

from vitalfew.prediction.predictor import Predictor
from vitalfew.prediction.residuals import StoredCalls
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.sensitivity.failure_regions import FailureRegion
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.store.archive import Document
from vitalfew.store.schemas import dump_space, load_space


def dump_predictor(predictor: Predictor) -> Document:
    prepared = predictor.prepared
    arrays = {"rows": prepared.row_indices, "x": prepared.x, "values": prepared.values}
    rows = {"space": dump_space(prepared.space), "outputs": prepared.outputs} | arrays
    return {
        "rows": rows | prepared.to_document(),
        "surrogates": predictor.states,
        "outputs": {name: spec.model_dump() for name, spec in predictor.specs.items()},
        "names": predictor.names,
        "calls": predictor.calls.to_document() if predictor.calls else None,
    }


def load_predictor(document: Document) -> Predictor:
    rows = document["rows"]
    regions = {
        output: [FailureRegion.from_document(region) for region in stored_regions]
        for output, stored_regions in rows["failure_regions"].items()
    }
    prepared = PreprocessedDataset.from_document(
        rows,
        space=load_space(rows["space"]),
        outputs=tuple(rows["outputs"]),
        row_indices=rows["rows"],
        x=rows["x"],
        values=rows["values"],
        failure_regions=regions,
    )
    specs = {
        name: OutputSpec.from_mapping(keys, f"Output '{name}'") for name, keys in document["outputs"].items()
    }
    calls = StoredCalls.from_document(document["calls"]) if document["calls"] else None
    return Predictor(prepared, document["surrogates"], specs, document["names"], calls)
