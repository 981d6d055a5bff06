"""Search scores equal those of sentence-transformers' vectors under trec_eval."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

import numpy as np
import pytest
import pytrec_eval
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import evaluation
from text import tiny_checkpoints as tiny

from fastnn_client import InputError, TritonEncoder, evaluate, evaluate_retrieval, read_examples
from fastnn_client.processors import RerankingProcessor, RetrievalProcessor


def trec_eval(grades, run):
    """The run's three scores. trec_eval cuts no reciprocal rank, so that gets the first ten."""
    first = {q: dict(sorted(own.items(), key=lambda p: -p[1])[:10]) for q, own in run.items()}
    measures = {
        "ndcg_at_10": "ndcg_cut_10",
        "mrr_at_10": "recip_rank",
        "recall_at_100": "recall_100",
    }
    scores = {}
    for name, measure in measures.items():
        evaluator = pytrec_eval.RelevanceEvaluator(grades, {measure})
        found = evaluator.evaluate(first if name == "mrr_at_10" else run)
        scores[name] = 100 * mean(own[measure] for own in found.values())
    return pytest.approx(scores, abs=0.02)


@pytest.fixture(scope="module")
def cross_encoder(folder):
    return CrossEncoder(str(folder / "reranker"), device="cpu", activation_fn=torch.nn.Identity())


def searched(local, collection):
    queries = local.encode_query(list(collection.queries.values()))
    scores = local.similarity(queries, local.encode_document(list(collection.corpus.values())))
    pairs = zip(collection.queries, scores.tolist(), strict=True)
    return {query: dict(zip(collection.corpus, own, strict=True)) for query, own in pairs}


def test_retrieval_alone_and_reranked(clients, local, cross_encoder, collection):
    run = searched(local, collection)
    report = evaluate_retrieval(clients["embedder"], collection.path)
    assert report.metrics == trec_eval(collection.grades, run)
    assert (report.examples, report.intervals.keys()) == (24, report.metrics.keys())
    notes = " ".join(report.notes)
    assert "searched: 2,301" in notes
    assert all(f"{end}: 1." in notes for end in ("like any other", "as missed", "were left out"))
    assert report.worst_errors[0].input in collection.queries.values()

    for query, own in run.items():
        top = sorted(own, key=own.get, reverse=True)[:7]
        pairs = [(collection.queries[query], collection.corpus[name]) for name in top]
        own.update(zip(top, (1000 + cross_encoder.predict(pairs)).tolist(), strict=True))
    options = {"rerank": clients["reranker"], "rerank_top": 7}
    reranked = evaluate_retrieval(clients["embedder"], collection.path, **options)
    assert reranked.metrics == trec_eval(collection.grades, run)
    assert reranked.metrics != report.metrics
    assert "first 7 of each ranking were reordered by reranker" in reranked.notes[-1]


def test_a_run_resumes_and_compares_on_its_own_corpus_alone(clients, collection, tmp_path):
    def score(name="embedder", **options):
        return evaluate_retrieval(clients[name], collection.path, **options)

    path = tmp_path / "p.jsonl"
    whole = score(predictions=path)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:9]))
    with pytest.raises(InputError, match="option rerank"):
        score(predictions=path, resume=True, rerank=clients["reranker"])
    resumed = score(predictions=path, resume=True)
    assert (resumed.resumed, resumed.metrics) == (9, pytest.approx(whole.metrics, abs=0.02))
    for against in path, clients["embedder"]:
        assert score("other", against=against).against.metrics == pytest.approx(
            whole.metrics, abs=0.02
        )
    collection.write("corpus", [{"_id": "d1", "text": "a river"}])
    for options in {"predictions": path, "resume": True}, {"against": path}:
        with pytest.raises(InputError, match="other data"):
            score(**options)


def test_options_reach_the_other_model_and_guard_resuming(clients, collection, tmp_path):
    texts = list(collection.corpus.values())
    graded = [
        {"query": query, "candidates": texts[n : n + 9], "grades": [2, 1, *[0] * 7]}
        for n, query in enumerate(collection.queries.values())
    ]
    for name, kind, option, score, data in (
        (
            "embedder",
            RetrievalProcessor,
            {"query_prompt": "in "},
            evaluate_retrieval,
            collection.path,
        ),
        ("reranker", RerankingProcessor, {"max_length": 10}, evaluate, graded),
    ):
        client, path = clients[name], tmp_path / f"{name}.jsonl"
        usual = score(client, data, kind.from_client(client), predictions=path)
        changed = kind.from_client(client, **option)
        report = score(client, data, changed, against=client)
        assert report.against.metrics == pytest.approx(report.metrics, abs=0.02)
        assert report.metrics != pytest.approx(usual.metrics, abs=0.02)
        with pytest.raises(InputError, match=f"option {min(option)}"):
            score(client, data, changed, predictions=path, resume=True)


def test_the_command_writes_a_run_that_trec_eval_scores_as_we_do(fastnn, server, collection):
    flags = [collection.path, "--task=retrieval", "-u", server.grpc_url, "-m", "embedder"]
    flags += ["--rerank=reranker", "--rerank-top=5"]
    report = json.loads(fastnn("eval", *flags, "--json", "--fail-under=ndcg_at_10=1").out)
    assert fastnn("predict", *flags, "-o", "run.trec").code == 0
    with Path("run.trec").open() as file:
        run = pytrec_eval.parse_run(file)
    assert {len(own) for own in run.values()} == {100}
    assert report["metrics"] == trec_eval(collection.grades, run)
    assert "need --task retrieval" in fastnn("eval", "run.trec", *flags[2:]).failure()


def test_the_command_exports_and_serves_a_checkpoint(fastnn, folder, local, collection):
    flags = [collection.path, "--task=retrieval", "-m", folder / "embedder", "--json"]
    expected = trec_eval(collection.grades, searched(local, collection))
    assert json.loads(fastnn("eval", *flags).out)["metrics"] == expected


def test_a_query_in_the_corpus_is_not_its_own_answer(clients, collection):
    texts = {"q0": collection.queries["q0"], "q1": "another text", "d1": "a river"}
    collection.write("corpus", ({"_id": name, "text": text} for name, text in texts.items()))
    evaluate_retrieval(
        clients["other"], collection.path, predictions=(path := collection.path / "p")
    )
    first, second = [json.loads(line)["documents"] for line in path.read_text().splitlines()[:2]]
    assert (sorted(first), sorted(second)) == (["d1", "q1"], ["d1", "q0", "q1"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("corpus.jsonl", '{"_id": "d1", "text": "a"}\n{"text": "b"}\n', "corpus.jsonl:2: the _id"),
        ("corpus.jsonl", '{"_id": "d1", "body": "a"}\n', "no 'text'"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\nq1\td1\thigh\n", "test.tsv:2: the score"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\n7\td1\t1\n", "no judgement"),
        ("corpus.jsonl", '{"_id": "1.0", "text": "a"}\n', "no judged document"),
    ],
)
def test_a_bad_collection_is_named(clients, collection, name, content, message):
    (collection.path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        evaluate_retrieval(clients["embedder"], collection.path)


@pytest.mark.parametrize("form", ["lists", "objects", "positive and negative", "table"])
def test_reranking_reads_each_usual_form(clients, cross_encoder, tmp_path, form):
    queries = [tiny.sentence(4, n) for n in range(12)]
    texts = [[tiny.sentence(9, 100 * n + k) for k in range(14)] for n in range(12)]
    flags, rows = [1] * 3 + [0] * 11, []
    for query, own in zip(queries, texts, strict=True):
        graded = [{"text": text, "grade": flag} for text, flag in zip(own, flags, strict=True)]
        rows += {
            "lists": [{"query": query, "candidates": own, "grades": flags}],
            "objects": [{"query": query, "candidates": graded}],
            "positive and negative": [{"query": query, "positive": own[:3], "negative": own[3:]}],
            "table": [
                {"query": query, "document": one["text"], "grade": one["grade"]} for one in graded
            ],
        }[form]
    rows.sort(key=lambda row: len(row.get("document", "")))  # a query's rows may lie apart
    (path := tmp_path / "c.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    processor = RerankingProcessor.from_client(clients["reranker"])
    report = evaluate(clients["reranker"], read_examples(path, "reranking"), processor)
    scores = [
        cross_encoder.predict([(q, t) for t in own]) for q, own in zip(queries, texts, strict=True)
    ]
    run = {
        str(n): dict(zip("abcdefghijklmn", own.tolist(), strict=True))
        for n, own in enumerate(scores)
    }
    assert report.metrics == trec_eval({name: dict.fromkeys("abc", 1) for name in run}, run)


def test_the_encoder_stands_in_for_a_sentence_transformer(clients, local, collection):
    encoder, texts = TritonEncoder(clients["embedder"]), ["a river ", "paris", "the city of anna"]
    for method in "encode", "encode_query", "encode_document":
        for given, options in (
            (texts, {}),
            (texts[0], {"normalize_embeddings": True}),
            (texts, {"prompt": "in ", "truncate_dim": 4}),
        ):
            ours, theirs = (getattr(one, method)(given, **options) for one in (encoder, local))
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
    np.testing.assert_allclose(
        encoder.embed_documents(texts), local.encode_document(texts), atol=1e-4
    )
    np.testing.assert_allclose(encoder.embed_query("a"), local.encode_query("a"), atol=1e-4)
    with pytest.raises(InputError, match="output_value"):
        encoder.encode(texts, output_value="token_embeddings")

    corpus = dict(list(collection.corpus.items())[:200])
    relevant = {q: {d for d, grade in own.items() if grade} for q, own in collection.grades.items()}
    first, second = list(corpus.values())[:30], list(corpus.values())[30:60]
    samples = [{"query": q, "positive": first[:3], "negative": second} for q in first[5:9]]
    for evaluator in (
        evaluation.InformationRetrievalEvaluator(collection.queries, corpus, relevant),
        evaluation.EmbeddingSimilarityEvaluator(first, second, list(range(30))),
        evaluation.RerankingEvaluator(samples),
        evaluation.TripletEvaluator(first[:15], first[15:], second[:15]),
    ):
        assert evaluator(encoder) == pytest.approx(evaluator(local), abs=1e-4)


def test_the_encoder_imports_neither_library():
    code = "import sys; from fastnn_client import TritonEncoder; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "sentence_transformers" not in loaded
    assert "langchain" not in loaded


@pytest.mark.full
def test_cranfield_gives_the_known_scores(fastnn, shared_data):
    flags = ["--task=retrieval", "-m", "sentence-transformers/all-MiniLM-L6-v2", "--json"]
    rerank = ["--rerank=cross-encoder/ms-marco-MiniLM-L6-v2", "--rerank-top=10"]
    for more, known in ([], [38.19, 53.80, 77.24]), (rerank, [39.02, 55.37, 77.24]):
        report = json.loads(fastnn("eval", shared_data / "cranfield", *flags, *more).out)
        assert list(report["metrics"].values()) == pytest.approx(known, abs=0.1)
