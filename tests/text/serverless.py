"""What a processor does, seen through its public calls and without a server."""

import json

from fastnn_client import ModelSpec, ServedModel, TensorSpec


def served_model(inputs=(), outputs=(), config=None):
    """A model's description, for `for_model` and `from_client`.

    A tensor is written `"name TYPE dim dim"`, with its batch axis. `config` is the `config.json`
    that the export recorded.
    """

    def specs(tensors):
        parts = map(str.split, tensors)
        return tuple(TensorSpec(name, kind, tuple(map(int, dims))) for name, kind, *dims in parts)

    record = json.dumps({"settings": {"config.json": config}})
    parameters = (("fastnn_version_1", record),) if config else ()
    spec = ModelSpec("m", ("1",), "", specs(inputs), specs(outputs), _parameters=parameters)
    return ServedModel(spec, "1")


def plain(tensors):
    return {name: value.tolist() for name, value in tensors.items()}


def unpadded_rows(processor, examples):
    """The rows of examples that were encoded together, as lists without their padding."""
    return [
        {name: value[number][mask.bool()].tolist() for name, value in batch.items()}
        for batch in processor.process_batch(examples, 1000)
        for number, mask in enumerate(batch["attention_mask"])
    ]


def scores_of(processor, results, examples):
    """The task's own scores for these results."""
    (metric,) = processor.default_metrics().values()
    metric.update(*processor.metric_inputs(results, list(map(processor.target, examples))))
    return metric.compute()
