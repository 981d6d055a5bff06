"""The flags of retrieval, whose data is a whole collection."""

from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.data_flags import DataFlags
from fastnn_client._cli.job import Job
from fastnn_client._cli.model_flags import ModelFlags
from fastnn_client._errors import InputError
from fastnn_client.processors._table import processor_class

if TYPE_CHECKING:
    from fastnn_client._search.retrieval import Queries


@dataclass(frozen=True)
class SearchFlags:
    """An option group: see `with_option_groups`."""

    split: Annotated[
        str | None, Option(metavar="NAME", help="For retrieval, the file in qrels. Default: test.")
    ] = None
    rerank: Annotated[
        str | None,
        Option(metavar="MODEL", help="For retrieval, a cross-encoder that reorders the top."),
    ] = None
    rerank_top: Annotated[
        int | None, Option(metavar="N", help="How many documents it reorders. Default: 100.")
    ] = None

    def read(self, task: str, data_flags: DataFlags, **others: Any) -> "Queries | None":
        """The collection's queries, or `None` for a task whose data is a file of examples."""
        columns = processor_class(task).file_columns
        if not (columns and "beir" in columns.layouts):
            if self != SearchFlags():
                raise InputError("--split, --rerank and --rerank-top need --task retrieval")
            return None
        from fastnn_client._search.retrieval import Queries

        given = {
            one.name: getattr(data_flags, one.name) != one.default for one in fields(data_flags)
        }
        for name in {name for name, on in (given | others).items() if on} - {"data", "limit"}:
            raise InputError(f"--{name.replace('_', '-')} does not apply to retrieval")
        return Queries(data_flags.data, self.split, True, data_flags.limit)

    def add_reranker(
        self, queries: "Queries", flags: ModelFlags, connection: Connection, stack: ExitStack
    ) -> None:
        client, trusted = None, flags.trust_remote_code
        if self.rerank:
            own = ModelFlags(self.rerank, "reranking", trust_remote_code=trusted)
            plain = replace(connection, model_version=None, input_name=None, output_name=None)
            client = Job(own, plain, stack).client()
        queries.rerank_with(client, self.rerank_top, trust_remote_code=trusted)
