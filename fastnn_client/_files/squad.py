"""SQuAD 1.1 and 2.0."""

from collections.abc import Iterator
from typing import Any

from fastnn_client._files.options import ReadOptions
from fastnn_client.processors._shared.cells import objects


def squad_records(articles: list[Any], options: ReadOptions) -> Iterator[tuple[str, Any]]:
    options.require_layout("squad", "is a SQuAD file, which is")
    options.refuse_columns("SQuAD JSON")
    for a, article in enumerate(objects({"data": articles}, "data", str(options.path))):
        in_article = f"{options.path}, data[{a}]"
        for p, paragraph in enumerate(objects(article, "paragraphs", in_article)):
            in_paragraph = f"{in_article}.paragraphs[{p}]"
            shared = {"title": article.get("title"), "context": paragraph.get("context")}
            for q, entry in enumerate(objects(paragraph, "qas", in_paragraph)):
                answers = [] if entry.get("is_impossible") is True else entry.get("answers")
                own = {"id": entry.get("id"), "question": entry.get("question"), "answers": answers}
                yield f"{in_paragraph}.qas[{q}]", shared | own
