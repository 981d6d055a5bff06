"""Whether a served model matches a local one."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import Dataset

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._reports.report import Comparison
from fastnn_client._runs.loop import Pace, Run, each_block
from fastnn_client._runs.progress import estimate, progress_bar
from fastnn_client._runs.sharding import numbered
from fastnn_client.processors.base import Processor
from fastnn_client.processors.batches import Batch
from fastnn_client.processors.building import fit_processor
from fastnn_client.processors.outputs import has_token_axis, largest_difference
from fastnn_client.processors.rows import Row


class _SideBySide(Run):
    """Runs each batch through the local module too. A result says whether the two agree."""

    module: torch.nn.Module
    max_difference = 0.0

    def decode_rows(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> Sequence[Any]:
        batch = self.processor.collate(rows)
        local = self._run_locally(batch, list(outputs))
        mask = batch.get("attention_mask")
        for name, value in local.items():
            difference = _largest_difference(name, outputs[name], value, mask)
            self.max_difference = max(self.max_difference, difference)
        served = {name: outputs[name] for name in local}
        return list(
            zip(super().decode_rows(served, rows), super().decode_rows(local, rows), strict=True)
        )

    def decode_example(self, parts: Sequence[Any], rows: Sequence[Row]) -> bool:
        served, local = zip(*parts, strict=True)
        results = super().decode_example(served, rows), super().decode_example(local, rows)
        return self.processor.same_prediction(*results)

    def _run_locally(self, batch: Batch, names: list[str]) -> dict[str, torch.Tensor]:
        """The module's outputs, under the names of the served model's."""
        device = next((p.device for p in self.module.parameters()), torch.device("cpu"))
        inputs = {name: batch[name].to(device) for name in batch if name in self.model.inputs}
        with torch.inference_mode():
            # A plain module calls its one argument what it likes.
            given = self.module(*inputs.values()) if len(inputs) == 1 else self.module(**inputs)
        if isinstance(given, Mapping):
            found = {n: given.get(n, given.get(n.rpartition("__")[0])) for n in names}
        else:
            values = given if isinstance(given, tuple | list) else [given]
            found = dict(zip(names, values, strict=False))
        local = {name: value.cpu() for name, value in found.items() if value is not None}
        if not local:
            raise InputError(
                f"the served model gives {', '.join(names)}, the local one {', '.join(given)}"
            )
        return local


def _largest_difference(name: str, served: torch.Tensor, local: torch.Tensor, mask: Any) -> float:
    if served.shape != local.shape:
        raise InputError(
            f"output {name!r} has shape {list(served.shape)} from the served model, "
            f"but {list(local.shape)} from the local one"
        )
    if mask is not None and len(served) and has_token_axis(name, served[0], mask.shape[1]):
        served, local = served.cpu()[mask.bool()], local[mask.bool()]  # padding is never used
    return largest_difference({name: served}, {name: local}) or 0.0


def compare(
    client: FastNNClient,
    local_module: torch.nn.Module,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[Any],
    *,
    concurrency: int | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Give a served model and a local one the same batches, and measure how they differ.

    The module runs in evaluation mode, and gets its modes back. The other arguments are as for
    `predict`.
    """
    model = ServedModel.of(client)
    if any(declared.datatype == "BYTES" for declared in model.spec.inputs):
        raise InputError(
            f"model {model.name!r} takes raw text or files, and a local module takes tensors: "
            "compare with the model behind it, or use --against"
        )
    fitted, pace = fit_processor(processor, client, model), Pace(concurrency, batch_tokens)
    run = _SideBySide(client, client._blocking_session(), model, fitted, pace, {})
    run.module, run.joins_rows = local_module, True
    examples = processor.as_examples(examples)
    training = [module for module in local_module.modules() if module.training]
    local_module.eval()
    seen = equal = 0
    try:
        with (
            progress_bar("Comparing", estimate(examples), progress) as advance,
            closing(each_block(run.blocks(numbered(examples)))) as blocks,
        ):
            for block in blocks:
                advance(block.answered)
                seen, equal = seen + len(block.results), equal + sum(block.results)
    finally:
        for module in training:
            module.training = True
    if not seen:
        raise InputError("there are no examples to compare on")
    return Comparison(
        examples=seen, max_difference=run.max_difference, equal_predictions=100 * equal / seen
    )
