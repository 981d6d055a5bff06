import random

import pytest

from fastnn_client import InputError
from fastnn_client.metrics.generated_text import GeneratedTextScores

sacrebleu = pytest.importorskip("sacrebleu", reason="needs the [generation] extra")

WORDS = ["the", "The", "cat", "sat", "on,", "mat.", "Straße", "猫が", "3.5"]


@pytest.mark.parametrize("tokenizer", ["13a", "zh"])
def test_scores_equal_sacrebleus_in_updates_of_any_size(tokenizer):
    rng = random.Random(0)

    def sentence(least):
        return " ".join(rng.choices(WORDS, k=rng.randint(least, 14)))

    texts = [sentence(0) for _ in range(60)]
    references = [[sentence(1) for _ in range(rng.randint(1, 3))] for _ in texts]
    texts[:6] = [own[-1] for own in references[:6]]
    metric = GeneratedTextScores(tokenizer)
    for part in (slice(1), slice(1, 1), slice(1, 20), slice(20, None)):
        metric.update(texts[part], references[part])
    streams = [[own[n] if n < len(own) else None for own in references] for n in range(3)]
    assert metric.compute() == pytest.approx(
        {
            "exact_match": 10,
            "bleu": sacrebleu.corpus_bleu(texts, streams, tokenize=tokenizer).score,
            "chrf": sacrebleu.corpus_chrf(texts, streams).score,
        }
    )


def test_an_exact_match_forgives_only_the_spaces_around_it():
    metric = GeneratedTextScores()
    metric.update([" Paris\n", "paris", "Paris.", "Par is"], [["Rome", "Paris"]] * 4)
    assert metric.compute()["exact_match"] == 25
    with pytest.raises(InputError, match="must be one of"):
        GeneratedTextScores("words")
