"""Reading a folder in BEIR's layout."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._files.reading import read_examples
from fastnn_client._predictions.fingerprints import digest_of
from fastnn_client.processors.cells import exact_text, number
from fastnn_client.processors.examples import blame, require

_WHOLE_ROWS = "fastnn_client.processors:Processor"  # a task that names no columns
_LAYOUT = "corpus.jsonl, queries.jsonl and qrels/test.tsv"


class Collection:
    """A corpus, which is read anew on each pass, and the queries that one split judges.

    Attributes:
        queries: Each with its `judgements`. Without any, all queries.
        unknown_queries: How many judgements name a query that the collection lacks.
    """

    def __init__(self, folder: Path, split: str | None) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder} is no folder; retrieval reads one that holds {_LAYOUT}")
        self.corpus = _find(folder, "corpus")
        judgements = _read_judgements(folder / "qrels", split)
        # The digest makes a file of predictions good for this corpus alone.
        corpus, queries = digest_of(self.corpus), {}
        for index, row in enumerate(read_examples(_find(folder, "queries"), _WHOLE_ROWS)):
            with blame(row, index):
                if (name := _id(row)) in queries:
                    raise InputError(f"two queries have the id {name!r}")
                if judgements is None or name in judgements:
                    text = exact_text(row.get("text"), "query")
                    judged = {"judgements": judgements[name]} if judgements else {}
                    queries[name] = {"id": name, "query": text, "corpus": corpus, **judged}
        self.queries = list(queries.values())
        unknown = (judgements or {}).keys() - queries.keys()
        self.unknown_queries = sum(len((judgements or {})[name]) for name in unknown)
        if not queries:
            raise InputError(f"no judgement in {folder / 'qrels'} names an id of its queries")

    def documents(self) -> Iterator[dict[str, Any]]:
        """Each document's `id`, its title and text as one `text`, and its `source`."""
        for index, row in enumerate(read_examples(self.corpus, _WHOLE_ROWS)):
            with blame(row, index):
                if "text" not in row:
                    require(row, "text")
                parts = (row.get(key) for key in ("title", "text"))
                text = " ".join("" if part is None else str(part) for part in parts).strip()
                yield {
                    "source": row.get("row_source") or row["source"],
                    "id": _id(row),
                    "text": text,
                }


def _find(folder: Path, stem: str) -> Path:
    if found := [path for end in ("", ".gz") if (path := folder / f"{stem}.jsonl{end}").is_file()]:
        return found[0]
    raise InputError(f"{folder} has no {stem}.jsonl; retrieval reads {_LAYOUT}")


def _id(row: Mapping[str, Any]) -> str:
    return exact_text(row.get("_id", row.get("id")), "_id").strip()


def _read_judgements(folder: Path, split: str | None) -> dict[str, dict[str, float]] | None:
    """Each query's grades by document."""
    files = {path.stem: path for path in sorted(folder.glob("*.tsv"))}
    if not files and split is None:
        return None
    name = split or (next(iter(files)) if len(files) == 1 else "test")
    if name not in files:
        found = ", ".join(files) or "none"
        raise InputError(f"{folder} has no {name}.tsv; choose with --split (split=): {found}")
    judgements: dict[str, dict[str, float]] = {}
    for index, row in enumerate(read_examples(files[name], _WHOLE_ROWS, header_row=True)):
        cells = {key.strip().lower(): cell for key, cell in row.items()}
        with blame(row, index):
            query, document = (
                str(require(cells, key)).strip() for key in ("query-id", "corpus-id")
            )
            grade = number(require(cells, "score"), "score")
            if judgements.setdefault(query, {}).setdefault(document, grade) != grade:
                raise InputError(f"query {query} has two grades for document {document}")
    return judgements
