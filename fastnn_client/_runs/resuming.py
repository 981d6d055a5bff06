"""Going on from a file of predictions."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from fastnn_client._predictions.fingerprints import Fingerprints
from fastnn_client._predictions.output_files import LinesWriter
from fastnn_client._predictions.prediction_lines import Record, says_the_same
from fastnn_client._runs.loop import Numbered, Run
from fastnn_client._runs.workers import Work
from fastnn_client.processors.examples import name_example

Saved = tuple[int, Any, list[Record]]  # an example's position, the example, and its lines

_CHECKED = 8
_TIES = 0.25  # the share of answers that a near tie may change


class Resumption:
    """Gives the examples that the file holds, each with its lines, and then keeps the `rest`.

    Args:
        work: Gives an example's lines as the run would write them.
    """

    def __init__(
        self, run: Run, writer: LinesWriter | None, examples: Numbered, work: Work
    ) -> None:
        self._run, self._writer, self._work = run, writer, work
        self.rest: Iterator[tuple[int, Any]] = iter(examples)

    def __iter__(self) -> Iterator[Saved]:
        saved = self._saved()
        first = list(islice(saved, 1))
        if first:  # a DataLoader's batch has a line for each row
            first += islice(saved, max(_CHECKED // len(first[0][2]) - 1, 0))
        self._require_same_answers(first)
        return chain(first, saved)

    def _saved(self) -> Iterator[Saved]:
        if not (self._writer and (file := self._writer.saved)):
            return
        fingerprints = Fingerprints(self._run.processor)
        for index, example in self.rest:
            if index >= file.count:
                self.rest = chain([(index, example)], self.rest)
                return
            yield index, example, file.take_for(fingerprints, index, example)

    def _require_same_answers(self, first: Sequence[Saved]) -> None:
        """Only our exports record their weights. Any other model must show that it is the same."""
        run, writer = self._run, self._writer
        if not (first and writer and writer.saved) or run.model.record.weights:
            return
        if run.caller.session.settings.retries == 0:  # no row may be sent twice
            return
        examples = [(index, example) for index, example, _ in first]
        saved = [writer.saved_values(index, lines) for index, _, lines in first]
        now = self._answers(examples)
        changed = [
            place
            for place, pair in enumerate(zip(now, saved, strict=True))
            if not says_the_same(*pair)
        ]
        # A model that answers at random cannot show it.
        if len(changed) > _TIES * len(first) and says_the_same(now, self._answers(examples)):
            index, example = examples[changed[0]]
            raise writer.saved.refusal(
                f"model {run.model.name!r} now gives other answers, as for "
                f"{name_example(example, index)}, so it is not the model that made the file"
            )

    def _answers(self, examples: Numbered) -> list[Any]:
        blocks = self._work.blocks(self._run.again(), examples)
        return [lines for block in blocks for lines in block.results]
