import json

import pytest
import torch
from text import tiny_checkpoints as tiny

from fastnn_client import InputError
from fastnn_client.processors import EmbeddingProcessor

TEXTS = [tiny.sentence(words, words) for words in (1, 4, 30)]


def describe(folder, pooling, *more_modules):
    """Add the files that sentence-transformers saves."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), *(("2", m) for m in more_modules)]
    (folder / "1_Pooling").mkdir()
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules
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
        alone = processor.tokenizer(text, truncation=True, max_length=limit, return_tensors="pt")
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


def test_a_module_that_is_not_run_is_not_skipped_silently(tmp_path):
    tiny.save_checkpoint(tmp_path, "BertModel")
    describe(tmp_path, {"pooling_mode_cls_token": True}, "Dense")
    with pytest.raises(InputError, match="Dense"):
        EmbeddingProcessor.from_pretrained(tmp_path)
    assert EmbeddingProcessor.from_pretrained(tmp_path, pooling="cls").max_length == 12
