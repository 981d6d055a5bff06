import json

import pytest
import torch
from text import tiny_checkpoints as tiny

from fastnn_client import InputError, export_model
from fastnn_client.processors import EmbeddingProcessor

POOLINGS = ["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
TOKENIZER = tiny.wordpiece_tokenizer()
TEXTS = [tiny.sentence(words, words) for words in (1, 4, 30)]


def describe(folder, pooling, *more_modules):
    """Add the files that sentence-transformers saves."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), *(("2", m) for m in more_modules)]
    (folder / "1_Pooling").mkdir()
    files = {
        "modules.json": [
            {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in modules
        ],
        "sentence_bert_config.json": {"max_seq_length": 12},
        "1_Pooling/config.json": pooling,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        (None, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda s: s[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode_weightedmean_tokens": True}, lambda s: s.flip(0).cumsum(0).sum(0)),
    ],
)
def test_pooling_follows_the_checkpoint_and_ignores_padding(tmp_path, settings, pool):
    model = tiny.save_checkpoint(tmp_path, "BertModel")
    if settings:
        describe(tmp_path, settings, "Normalize")
    processor = EmbeddingProcessor.from_pretrained(tmp_path)
    for text, result in zip(TEXTS, tiny.run_locally(processor, model, TEXTS), strict=True):
        limit = 12 if settings else None
        alone = TOKENIZER(text, truncation=True, max_length=limit, return_tensors="pt")
        expected = pool(model(**alone).last_hidden_state[0].detach())
        torch.testing.assert_close(result.vector, expected / expected.norm(), atol=1e-4, rtol=0)


def test_a_pair_is_embedded_apart_and_compared(tmp_path):
    model = tiny.save_checkpoint(tmp_path, "BertModel")
    processor = EmbeddingProcessor.from_pretrained(tmp_path, normalize=False)
    first, second, pair = tiny.run_locally(processor, model, [*TEXTS[:2], TEXTS[:2]])
    assert first.vector.norm() > 2
    assert first.similarity is None
    cosine = first.vector @ second.vector / first.vector.norm() / second.vector.norm()
    assert pair.similarity == pytest.approx(float(cosine), abs=1e-5)


@pytest.mark.parametrize("module", ["Dense", "SpladePooling"])
def test_a_module_that_is_not_run_is_not_skipped_silently(tmp_path, module):
    model = tiny.save_checkpoint(tmp_path, "BertModel")
    describe(tmp_path, {"pooling_mode_cls_token": True}, module)
    with pytest.raises(InputError, match=module):
        tiny.run_locally(EmbeddingProcessor.from_pretrained(tmp_path), model, TEXTS)
    without = EmbeddingProcessor.from_pretrained(tmp_path, pooling="cls")
    assert len(tiny.run_locally(without, model, TEXTS)[0].vector) == 16


@pytest.mark.parametrize("pooling", POOLINGS)
def test_an_export_pools_as_the_processor_does(tmp_path, pooling):
    model = tiny.save_checkpoint(tmp_path / "encoder", "BertModel")
    describe(tmp_path / "encoder", {"word_embedding_dimension": 16, "pooling_mode": pooling})
    folder = export_model(tmp_path / "encoder", tmp_path / "models", format="torchscript")
    exported = torch.jit.load(folder / "1" / "model.pt")
    for side in ("left", "right"):
        tokenizer = tiny.wordpiece_tokenizer(padding_side=side)
        processor = EmbeddingProcessor(tokenizer, pooling=pooling, normalize=False)
        (batch,) = processor.process_batch(TEXTS)
        inputs = (batch[name] for name in ("input_ids", "attention_mask", "token_type_ids"))
        (pooled,) = (output for output in exported(*inputs) if output.ndim == 2)
        results = tiny.run_locally(processor, model, TEXTS)
        vectors = torch.stack([result.vector for result in results])
        torch.testing.assert_close(vectors, pooled, atol=1e-4, rtol=0)


def test_only_the_vector_that_was_asked_for_is_read():
    def read(*available, **options):
        return EmbeddingProcessor(tiny.wordpiece_tokenizer(), **options).outputs_read(available)

    both = "last_hidden_state", "pooled_mean"
    assert read(*both) == read(*both, prompt="a ") == ["pooled_mean"]
    assert read(*both, pooling="cls") == read(both[0]) == ["last_hidden_state"]
    assert read(*both, prompt="a ", include_prompt=False) == ["last_hidden_state"]


def save_with_prompts(folder, pooling):
    """A checkpoint whose own length, 40, is above its tokenizer's."""
    model = tiny.save_checkpoint(folder, "BertModel")
    tokenizer = tiny.wordpiece_tokenizer()
    tokenizer.model_max_length = 12
    tokenizer.save_pretrained(folder)
    describe(folder, {"word_embedding_dimension": 16, **pooling})
    prompts = {"query": "who: ", "document": "the film: "}
    settings = {"prompts": prompts, "default_prompt_name": "query", "truncate_dim": 6}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 40}')
    return model


@pytest.mark.parametrize(
    ("options", "prompt"),
    [({}, "who: "), ({"prompt_name": "document"}, "the film: "), ({"prompt": ""}, "")],
)
def test_saved_prompts_dimensions_and_length_are_followed(tmp_path, options, prompt):
    model = save_with_prompts(tmp_path, {"pooling_mode": "mean"})
    processor = EmbeddingProcessor.from_pretrained(tmp_path, normalize=False, **options)
    for text, result in zip(TEXTS, tiny.run_locally(processor, model, TEXTS), strict=True):
        alone = TOKENIZER(prompt + text, truncation=True, max_length=40, return_tensors="pt")
        expected = model(**alone).last_hidden_state[0].mean(0)[:6]
        torch.testing.assert_close(result.vector, expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="'passage'; the names: query, document"):
        EmbeddingProcessor.from_pretrained(tmp_path, prompt_name="passage")


@pytest.mark.full
@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_vectors_equal_sentence_transformers(tmp_path, pooling, include_prompt):
    library = pytest.importorskip("sentence_transformers")
    model = save_with_prompts(tmp_path, {"pooling_mode": pooling, "include_prompt": include_prompt})
    expected = library.SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    processor = EmbeddingProcessor.from_pretrained(tmp_path, normalize=False)
    vectors = [result.vector for result in tiny.run_locally(processor, model, TEXTS)]
    torch.testing.assert_close(torch.stack(vectors), torch.tensor(expected), atol=1e-4, rtol=0)
