"""The scores of texts, in every script, each against an independent reference."""

import json
import random
import subprocess
import sys

import jiwer
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.tasks.mlqa import utils as mlqa
from metrics import simulated
from metrics.simulated import score
from seqeval import metrics as seqeval
from torchmetrics.functional.text import squad
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from fastnn_client import InputError
from fastnn_client.metrics import EntityScores, ErrorRates, GeneratedTextScores, SquadScores
from fastnn_client.metrics.normalizers import EnglishNormalizer, normalize_basic, normalize_pair

# Each language's words, with some that are in no script of its own, and what goes between them.
LANGUAGES = {
    "en": ("the The cat sat on, mat. Straße 3.5 β-cell", " "),
    "hi": ("मेरा काम पूरा है। मोर कीमा 308 NASA", " "),
    "zh": ("今天 天气 很好。 我们 去 公园， 《散步》 308 NASA", ""),
    "ja": ("今日は 天気が いいです。 東京 公園へ 行きましょう コーヒー 308", ""),
    "th": ("วันนี้ อากาศ ดี มาก เรา ไป สวน 308", ""),
    "km": ("ថ្ងៃនេះ អាកាសធាតុ ល្អ ណាស់ យើង ទៅ", ""),
    "my": ("ဒီနေ့ ရာသီဥတု ကောင်း တယ် သွား မယ်", ""),
    "lo": ("ມື້ນີ້ ອາກາດ ດີ ຫຼາຍ ພວກເຮົາ ໄປ", ""),
}


def written(language, count=240, longest=9):
    """Made-up texts, and for each one to three references."""
    rng, (words, space) = random.Random(0), LANGUAGES[language]

    def text(least):
        return space.join(rng.choices(words.split(), k=rng.randint(least, longest)))

    references = [[text(1) for _ in range(rng.randint(1, 3))] for _ in range(count)]
    return [own[-1] if n % 10 == 0 else text(0) for n, own in enumerate(references)], references


@pytest.mark.parametrize(
    ("data", "predictions", "exact_match", "f1"),
    [
        ("dev-v1.1", "predictions-v1.1-bert-ensemble", 86.2062, 92.1956),
        ("dev-v2.0", "predictions-v2.0-bert-single", 78.7417, 81.7753),
    ],
)
def test_squad_gives_its_own_scorers_answers(shared_data, data, predictions, exact_match, f1):
    articles, answers = (
        json.loads((shared_data / "squad" / f"{name}.json").read_bytes())
        for name in (data, predictions)
    )
    questions = [q for a in articles["data"] for p in a["paragraphs"] for q in p["qas"]]
    targets = [[answer["text"] for answer in q["answers"]] for q in questions]
    scores = score(metric := SquadScores(), [answers[q["id"]] for q in questions], targets)
    assert not metric.notes()
    assert scores == pytest.approx({"exact_match": exact_match, "f1": f1}, abs=5e-5)


phrases = st.lists(st.sampled_from(["The", "a", "cat", "Cat,", "dog's", "é"])).map(" ".join)


@given(phrases, st.lists(phrases.map("cat {}".format), min_size=1))
def test_squad_equals_torchmetrics(prediction, answers):
    target = {"id": "1", "answers": {"text": answers}}
    expected = squad({"id": "1", "prediction_text": prediction}, target)
    scores = score(SquadScores(), [prediction], [answers])
    assert scores == pytest.approx({name: float(x) for name, x in expected.items()}, abs=1e-4)


def test_a_question_without_an_answer_wants_an_empty_one():
    assert score(SquadScores(), ["", "x", ""], [[], [], ["x"]])["f1"] == pytest.approx(100 / 3)


@pytest.mark.parametrize("language", ["zh", "hi"])
def test_answers_in_other_scripts_equal_mlqas_scorer(language):
    pairs = list(zip(*written(language, longest=3), strict=True))
    expected = {
        name: sum(max(one(text, own, language) for own in answers) for text, answers in pairs) / 2.4
        for name, one in (("exact_match", mlqa.exact_match_score), ("f1", mlqa.f1_score))
    }
    assert score(metric := SquadScores(), *zip(*pairs, strict=True)) == pytest.approx(expected)
    assert "240 of the answers were scored as in MLQA" in metric.notes()[0]


def test_a_thai_answer_among_english_ones_gets_credit_for_a_part():
    answers = [["cat"], ["1939–45"], ["ดีมาก"]]
    assert score(SquadScores(), ["the cat", "193945", "ดี"], answers)["f1"] == pytest.approx(
        100 * (1 + 0 + 2 / 5) / 3
    )


@pytest.mark.parametrize(
    ("language", "chosen", "tokenizer"),
    [
        ("en", None, "13a"),
        ("hi", None, "13a"),
        ("zh", None, "zh"),
        ("ja", None, "ja-mecab"),
        *((language, None, "char") for language in ("th", "km", "my", "lo")),
        ("zh", "intl", "intl"),
    ],
)
def test_generated_text_equals_sacrebleu_in_updates_of_any_size(language, chosen, tokenizer):
    """This also pins the private methods of sacrebleu that give its statistics."""
    if tokenizer == "ja-mecab":
        pytest.importorskip("MeCab", reason="needs sacrebleu[ja]")
    (texts, references), metric = written(language), GeneratedTextScores(chosen)
    texts[0], references[0] = "308", ["308"]  # so the first update cannot tell the script
    for part in (slice(1), slice(1, 1), slice(1, 210), slice(210, None)):
        metric.update(texts[part], references[part])
    streams = [[own[n] if n < len(own) else None for own in references] for n in range(3)]
    scores = metric.compute()
    assert scores["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(texts, streams, tokenize=tokenizer).score
    )
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, streams).score)
    said = f"BLEU used sacrebleu's tokenizer {tokenizer} for 240 of the texts."
    assert metric.notes() == [said] * (tokenizer != "13a")


def test_bleu_splits_another_script_that_comes_late_whatever_the_model_wrote():
    english, chinese = "one two three four five", "今天天气很好"
    references = [[english]] * 220 + [[chinese]] * 100
    for last in "今天天气不好", "Hello":
        by_hand = [[english] * 220 + [" ".join(text)] * 100 for text in (last, chinese)]
        scores = score(metric := GeneratedTextScores(), [english] * 220 + [last] * 100, references)
        assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(by_hand[0], by_hand[1:]).score)
        assert "13a for 220 and char for 100" in metric.notes()[0]


def test_japanese_without_mecab_says_what_to_install():
    code = """if True:
        import sys
        sys.modules["MeCab"] = None
        from fastnn_client.metrics import GeneratedTextScores
        assert "torch" not in sys.modules
        GeneratedTextScores().update(["はい"] * 200, [["今日はいい天気です"]] * 200)"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'pip install "sacrebleu[ja]", or choose bleu_tokenizer' in said.stderr.splitlines()[-1]


def test_an_exact_match_forgives_only_the_spaces_around_it():
    metric = GeneratedTextScores()
    metric.update([" Paris\n", "paris", "Paris.", "Par is"], [["Rome", "Paris"]] * 4)
    assert metric.compute()["exact_match"] == 25
    assert metric.notes() == ["BLEU is 0, as it needs texts of four words or more."]
    with pytest.raises(InputError, match="must be one of"):
        GeneratedTextScores("words")


SPELLINGS = {"grey": "gray"}


@pytest.mark.parametrize("normalizer", [normalize_basic, EnglishNormalizer(SPELLINGS)])
@pytest.mark.parametrize(
    ("said", "heard"),
    [
        ("मेरा काम पूरा है", "मोर कीमा पारी हो"),
        ("பல் கடை", "பல கடி"),
        ("ดี ป่า", "ดู ป้อ"),
        ("がぎ", "かき"),
        ("мой всё", "мои все"),
        ("má tôi", "mà toi"),
        ("한국 사람", "항국 사랑"),
    ],
)
def test_a_wrong_mark_is_an_error_and_punctuation_is_none(normalizer, said, heard):
    wrong, right = (normalize_pair(normalizer, text, f"«{said}»!") for text in (heard, said))
    scores = score(ErrorRates(), [wrong[0]], [wrong[1]])
    unspaced = said.replace(" ", "") if said[0] == "ด" else said
    assert scores["wer"] == 100
    assert scores["cer"] == pytest.approx(100 * jiwer.cer(said, heard) * len(said) / len(unspaced))
    assert right == (said, said)


def test_english_is_normalised_as_whisper_does_it_whatever_was_heard():
    whisper, ours = EnglishTextNormalizer(SPELLINGS), EnglishNormalizer(SPELLINGS)
    said, heard = "Mr. Grey's café [noise] isn't twenty-one!", "mister grey 世界 twenty one"
    assert normalize_pair(ours, heard, said) == (whisper(heard), whisper(said).strip())
    assert ours(said) == whisper(said)
    assert normalize_basic("İstanbul ❤\ufe0f (ha) Cafe\u0301") == "istanbul café"


def test_wer_counts_characters_where_there_are_no_spaces_and_words_among_them():
    said, heard = ["我 用 iphone 拍照", "good day", ""], ["我用ipad 拍 照", "good 世界", "谢谢"]
    scores = score(metric := ErrorRates("basic"), heard, said)
    assert scores == pytest.approx({"wer": 100 * (1 + 1 + 2) / 7, "cer": 100 * (4 + 3 + 2) / 18})
    assert "keeps marks" in metric.notes()[0] and "1 of the references" in metric.notes()[1]


tags = st.sampled_from(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "XY")])


@given(st.lists(st.lists(st.tuples(tags, tags), min_size=1), min_size=1))
def test_entity_scores_equal_seqevals(sentences):
    predicted, expected = ([[pair[i] for pair in pairs] for pairs in sentences] for i in (0, 1))
    assert score(EntityScores(), predicted, expected) == pytest.approx(
        {
            name: 100 * getattr(seqeval, f"{name}_score")(expected, predicted, zero_division=0)
            for name in ("f1", "precision", "recall")
        }
    )


def test_each_kind_of_entitys_scores_equal_seqevals():
    predicted, expected = simulated.tags(50, seed=0)
    (metric := EntityScores()).update(predicted, expected)
    theirs = seqeval.classification_report(expected, predicted, output_dict=True)
    assert [(one.label, one.support, one.scores["f1"] / 100) for one in metric.per_class()] == [
        (kind, theirs[kind]["support"], pytest.approx(theirs[kind]["f1-score"])) for kind in "XY"
    ]
