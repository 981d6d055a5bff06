"""Converts a module, and accepts the result only if it answers as the original does."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from fastnn_client._errors import FastNNError, InputError
from fastnn_client._export import shapes
from fastnn_client._export.cache import announce
from fastnn_client._export.precision import shrink
from fastnn_client._export.signature import Batch, Flattened, Port
from fastnn_client._export.writers import FORMATS, Format, Runner, quietly, traceable

# Allowed differences, as a share of an output's largest value.
_TOLERANCE = {torch.float16: 1e-2}
_DEFAULT_TOLERANCE = 2e-4
_MASKED = 1e4  # scores such as -1e9 would otherwise count as an output's largest


class Unfaithful(FastNNError):
    """The model cannot be written in a format, or answers otherwise in it."""


class Converted(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    needs_cpu: bool
    run: Runner
    batches: list[Batch]  # small ones on which it was checked


def convert(
    module: Flattened,
    target: Format,
    folder: Path,
    batched: bool,
    free_axes: Mapping[str, Sequence[int]] | None,
    longest: int | None,
) -> Converted:
    """Write the model's file into `folder`."""
    example = module.example
    for name, tensor in (example | module.run(example)).items():
        if tensor.dtype not in target.dtypes:
            raise InputError(
                f"{name} is {tensor.dtype}, which Triton's {target.backend} backend cannot serve: "
                "convert it, as with model.float(), or wrap the model"
            )
    if batched:
        _check_rows_are_independent(module)
        example = shapes.with_rows(example, 2)  # an exporter takes a size of 1 as fixed
    example = shapes.padded(example)
    sizes = shapes.free_sizes(module, example, int(batched), free_axes)
    try:
        return _convert(module, target, folder, example, sizes, batched, longest)
    except Unfaithful:
        if free_axes is not None or not sizes:
            raise
    converted = _convert(module, target, folder, example, {}, batched, None)
    announce("The export differs from the model at other sizes, so it takes only the example's")
    return converted


def _convert(
    module: Flattened,
    target: Format,
    folder: Path,
    example: Batch,
    sizes: shapes.Sizes,
    batched: bool,
    longest: int | None,
) -> Converted:
    further = [shapes.mirrored(example), *shapes.lengthened(example, sizes, longest, batched)]
    if batched:
        sizes = sizes | {(name, 0): 3 for name in example}
    other = shapes.padded(shapes.resized(example, sizes))
    batches = [example, other]
    if batched:
        batches.append(shapes.with_rows(example, 1))
    expected, usual = [module.run(batch) for batch in batches], list(batches)
    for batch in further if target.writers else ():
        with suppress(Exception):  # the original may refuse it, in any way
            expected.append(module.run(batch))
            batches.append(batch)
    ports, path = _ports(expected), folder / target.file
    if not target.writers:
        return Converted(_ports(batches), ports, False, lambda x: [*module.run(x).values()], usual)
    before, failures = set(folder.iterdir()), []
    for write in target.writers:
        try:
            with quietly(), traceable():
                write(module, example, sizes, path)
                needs_cpu = target.adapt(path, ports)
                run = target.read(path, ports)
                for batch, outputs in zip(batches, expected, strict=True):
                    require_equal(outputs, run(batch), batch)
        except OSError:
            raise
        except Exception as error:  # the exporters and runtimes share no base class
            failures.append(error)
            for leftover in set(folder.iterdir()) - before:
                leftover.unlink()
        else:
            return Converted(_ports(batches), ports, needs_cpu, run, usual)
    reasons = map(_cause, failures)
    reason, first = "; and by another exporter: ".join(dict.fromkeys(reasons)), failures[0]
    raise Unfaithful(f"the model could not be exported as {target.file}: {reason}") from first


def _cause(error: BaseException) -> str:
    lines = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
    # TorchScript prints a traceback first.
    return lines[-1 if "TorchScript interpreter" in lines[0] else 0].rstrip(".")


def make_smaller(path: Path, precision: str, converted: Converted, batches: list[Batch]) -> float:
    """Shrink a checked ONNX file. Gives how far its outputs moved, as a share of the largest."""
    expected, before = list(map(converted.run, batches)), _megabytes(path.parent)
    try:
        shrink(path, precision)
        run = FORMATS["onnx"].read(path, converted.outputs)
        found = list(map(run, batches))
    except (FastNNError, OSError):
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise FastNNError(f"the model could not be made {precision}: {error}") from error
    moved = 0.0
    for place, port in enumerate(converted.outputs):
        old, new = (
            torch.cat([_unpadded(x[place], batch) for x, batch in zip(own, batches, strict=True)])
            for own in (expected, found)
        )
        if port.dtype.is_floating_point and (ordinary := old.abs() < _MASKED).any():
            gap = (new - old)[ordinary].abs().max() / old[ordinary].abs().max().clamp(min=1e-12)
            if not gap.isfinite():
                raise FastNNError(f"in {precision} its {port.name} overflows: export it as it is")
            moved = max(moved, float(gap))
    announce(
        f"As {precision} it takes {_megabytes(path.parent):.3g} MB, from {before:.3g}, and its "
        f"outputs moved by up to {moved:.2%} of their largest. Score it with fastnn eval --against"
    )
    return float(f"{moved:.3g}")


def _unpadded(output: torch.Tensor, batch: Batch) -> torch.Tensor:
    mask = batch.get("attention_mask")
    is_per_token = mask is not None and output.shape[: mask.dim()] == mask.shape
    return (output[mask != 0] if is_per_token else output).flatten()


def _megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.iterdir() if file.is_file()) / 1e6


def _check_rows_are_independent(module: Flattened) -> None:
    """The server joins the rows of different callers, and the client splits large batches."""
    advice = "Export it with max_batch_size=0, so that requests are never joined or split"
    if len({len(tensor) for tensor in module.example.values()}) > 1:
        raise InputError(f"the example's inputs differ in their number of rows. {advice}")
    batch = shapes.with_rows(module.example, 3)
    if shapes.runs(module, mirrored := shapes.mirrored(batch)):  # the example may have one row
        batch = {name: torch.cat([x[:2], mirrored[name][2:]]) for name, x in batch.items()}
    try:
        together, alone = module.run(batch), module.run(shapes.with_rows(batch, 1))
    except Exception as error:
        raise InputError(f"the model fails on another number of rows: {error}. {advice}") from error
    for name, output in together.items():
        if len(output) != 3 or _difference(alone[name], output[:1]):
            raise InputError(
                f"the output {name} is not one row for each input row, made from that row alone "
                f"(or it is random). {advice}"
            )


def require_equal(expected: Batch, actual: Sequence[torch.Tensor], batch: Batch) -> None:
    for (name, reference), output in zip(expected.items(), actual, strict=True):
        # Two tokens that are nearly as likely may swap places.
        if name != "top_ids" and (difference := _difference(reference, output)):
            shape = list(next(iter(batch.values())).shape)
            raise Unfaithful(f"on a batch of shape {shape}, its {name} {difference}")


def _difference(reference: torch.Tensor, output: torch.Tensor) -> str | None:
    if (output.shape, output.dtype) != (reference.shape, reference.dtype):
        return (
            f"is {output.dtype} {list(output.shape)}, and the original's is "
            f"{reference.dtype} {list(reference.shape)}"
        )
    if not reference.is_floating_point():
        return None if torch.equal(reference, output) else "differs from the original's"
    tolerance = _TOLERANCE.get(reference.dtype, _DEFAULT_TOLERANCE)
    ordinary = reference[reference.abs() < _MASKED].abs()
    floor = tolerance * (float(ordinary.max()) if ordinary.numel() else 0) + 1e-7
    if torch.allclose(output, reference, rtol=tolerance, atol=floor, equal_nan=True):
        return None
    return f"differs from the original's by up to {float((output - reference).abs().max()):.3g}"


def _ports(batches: Sequence[Batch]) -> list[Port]:
    ports = []
    for name, tensor in batches[0].items():
        seen = zip(*(batch[name].shape for batch in batches), strict=False)
        ports.append(
            Port(name, tensor.dtype, tuple(s[0] if len(set(s)) == 1 else -1 for s in seen))
        )
    return ports
