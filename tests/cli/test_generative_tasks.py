"""The tasks text-generation and text-to-speech, from Python and the command line."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from cli.serving import client_of
from PIL import Image
from serving.test_text_models import byte_tokenizer

from fastnn_client import (
    AudioChunk,
    Completion,
    FastNNClient,
    InputError,
    evaluate,
    predict,
    write_wav,
)
from fastnn_client.processors import TextGenerationProcessor, TextToSpeechProcessor

sacrebleu = pytest.importorskip("sacrebleu", reason="needs the [generation] extra")

TEMPLATE = "translate English to German: {en}"


@pytest.fixture(scope="module")
def tiny_t5(tmp_path_factory):
    """A random encoder-decoder behind the bundled llm."""
    folder = tmp_path_factory.mktemp("t5")
    byte_tokenizer(model_max_length=64).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=256, initializer_factor=5.0, decoder_start_token_id=0, **sizes)
    hf.T5ForConditionalGeneration(config).save_pretrained(folder)
    with client_of(folder) as client:
        yield folder, ["--url", client.url, "--model", client.model_name]


def write_lines(rows, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def greedy(checkpoint, prompts, max_tokens):
    """transformers' own answer to each prompt, its tokens, and whether it was cut."""
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(checkpoint)
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        answer = model.generate(ids, max_new_tokens=max_tokens, do_sample=False)[0, 1:]
        text = tokenizer.decode(answer, skip_special_tokens=True)
        yield text.strip(), len(answer), bool(answer[-1] != model.config.eos_token_id)


def test_an_encoder_decoder_scores_as_its_local_answers_do(fastnn, tiny_t5):
    folder, served = tiny_t5
    sources = ["one", "two words", "and three", "4"]
    prompts = [TEMPLATE.format(en=source) for source in sources]
    texts, tokens, cut = zip(*greedy(folder, prompts, 12), strict=True)
    assert len(set(texts)) > 1
    references = [*texts[:3], "something else"]
    data = write_lines({"en": en, "de": de} for en, de in zip(sources, references, strict=True))
    options = ["--option", f"template={TEMPLATE}", "--option", "max_tokens=12"]
    report = json.loads(fastnn("eval", data, *served, *options, "--label-column=de", "--json").out)
    assert report["metrics"] == pytest.approx(
        {
            "exact_match": 75,
            "bleu": sacrebleu.corpus_bleu(texts, [references]).score,
            "chrf": sacrebleu.corpus_chrf(texts, [references]).score,
        }
    )
    figures = report["figures"]
    assert figures["prompt_tokens"] == len("".join(prompts))
    assert (figures["completion_tokens"], figures["cut_by_max_tokens"]) == (sum(tokens), sum(cut))
    assert 0 < figures["first_piece_p50_ms"] <= figures["first_piece_p99_ms"]


def test_an_overlong_prompt_is_named(fastnn, tiny_t5):
    data = write_lines({"prompt": "a" * size} for size in (64, 65))
    run = fastnn("predict", data, *tiny_t5[1], "--option", "max_tokens=1")
    assert run.code != 0
    assert "data.jsonl:2" in run.err
    assert "the prompt has 65 tokens, and the model takes 1 to 64" in run.err


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("vllm", {}, {"max_tokens": 256, "temperature": 0}),
        ("vllm", {"top_p": 0.5, "max_tokens": 7}, {"max_tokens": 7, "top_p": 0.5}),
        (
            "vllm",
            {"parameters": {"temperature": 1, "lora_name": "a"}},
            {"max_tokens": 256, "temperature": 1, "lora_name": "a"},
        ),
        ("tensorrt_llm", {}, {"max_tokens": [[256]], "temperature": [[0]]}),
        (
            "tensorrt_llm",
            {"inputs": {"max_tokens": 3}},
            {"max_tokens": [[3]], "temperature": [[0]]},
        ),
        ("iterative", {}, {"max_tokens": [[256]]}),
    ],
)
def test_decoding_is_greedy_unless_told_otherwise(parrots, model, options, expected):
    with FastNNClient(parrots.http_url, model) as client:
        (done,) = predict(client, ["Hi"], TextGenerationProcessor.from_client(client, **options))
    got = json.loads(done.text)
    if model == "vllm":
        assert json.loads(got["sampling_parameters"][0]) == expected
    else:
        assert {k: got[k] for k in ("max_tokens", "temperature", "top_k") if k in got} == expected


def test_a_stop_string_and_a_cut_count_on_a_backend_that_reports_neither(parrots):
    def answer(**options):
        (done,) = predict(client, ["Hi"], TextGenerationProcessor(**options))
        return done

    with FastNNClient(parrots.grpc_url, "tensorrt_llm") as client:
        assert answer(max_tokens=5).finish_reason == "length"
        assert answer(max_tokens=5000).finish_reason == "stop"
        stopped = answer(max_tokens=5, stop='"')
    assert (stopped.text, stopped.finish_reason) == ("{", "stop")


def test_a_colleagues_model_gets_templates_and_images(fastnn, parrots):
    Image.new("RGB", (2, 2)).save("a.png")
    Path("data.csv").write_text('source,picture,question\nbook,a.png," Why? "\nweb,a.png,How?\n')
    served = ["-u", parrots.http_url, "-m", "vllm", "--task", "text-generation"]
    flags = ["--option", "template={source}:{question}", "--column", "image=picture"]
    lines = read_lines(fastnn("predict", "data.csv", *served, *flags).out)
    assert [line["prompt"] for line in lines] == ["book: Why? ", "web:How?"]
    for line in lines:
        got = json.loads(line["text"])
        assert (got["text_input"], got["image"][0][:5]) == ([line["prompt"]], "iVBOR")
    for template, message in [
        (
            "{questoin}",
            "data.csv:2: the example has no 'questoin' for the template; it has: source",
        ),
        ("{{question}}", "names no column"),
        ("{question", "is not valid"),
    ]:
        assert (
            message in fastnn("predict", "data.csv", *served, f"--option=template={template}").err
        )


def test_a_line_of_predict_can_be_scored_again():
    processor, done = TextGenerationProcessor(), Completion(" Paris", "stop")
    line = json.loads(json.dumps(processor.prediction_fields({"prompt": "Where?"}, done)))
    assert processor.read_prediction({"prompt": "Where?"}, line) == done


def test_a_line_break_that_the_shell_left_unread_is_refused():
    TextGenerationProcessor(template="\\nabla {question}", stop="\n")
    with pytest.raises(InputError, match="not a line break"):
        TextGenerationProcessor(stop="\\n")


def test_a_last_message_from_the_assistant_is_the_reference_and_is_not_sent(fastnn, parrots):
    byte_tokenizer(
        chat_template="{{ messages | map(attribute='content') | join }}"
    ).save_pretrained("t")
    turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Secret"}]
    served = ["-u", parrots.http_url, "-m", "iterative", "--task", "text-generation"]
    run = fastnn("eval", write_lines([{"messages": turns}]), *served, "--checkpoint=t", "--json")
    (worst,) = json.loads(run.out)["worst_errors"]
    assert worst["expected"] == "Secret"
    assert json.loads(worst["predicted"])["text_input"] == [["Question"]]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"prompt": "Hi"}, "example 0: it has no 'reference'"),
        ({"prompt": " ", "reference": "a"}, "the prompt is empty"),
        ({"prompt": "Hi", "reference": []}, "references is empty"),
        ({"prompt": "Hi", "reference": {"de": "a"}}, "reference should be text"),
        ({"messages": ["Hi"], "reference": "a"}, "needs a role and a content"),
    ],
)
def test_a_bad_example_is_named(parrots, example, message):
    with FastNNClient(parrots.grpc_url, "vllm") as client, pytest.raises(InputError, match=message):
        evaluate(client, [example], TextGenerationProcessor())


def read_wav(path):
    with wave.open(str(path)) as wav:
        return np.frombuffer(wav.readframes(wav.getnframes()), "i2") / 2**15, wav.getframerate()


def test_speech_is_a_wav_for_each_line_and_a_manifest(fastnn, parrots):
    pytest.importorskip("soundfile", reason="needs the [speech] extra")
    voice, texts = torch.arange(3200.0).sin() / 4, ["One.", "And two."]
    write_wav([AudioChunk(voice, 16_000)], "voice.wav")
    Path("lines.txt").write_text("\n".join(texts))
    served = ["--url", parrots.grpc_url, "--model", "spark"]
    options = ["--option=reference_audio=voice.wav", "--option=reference_text=Hello"]
    flags = ["--task=text-to-speech", "-o", "out/manifest.jsonl"]
    assert fastnn("predict", "lines.txt", *served, *options, *flags).code == 0
    lines = read_lines(Path("out/manifest.jsonl").read_text())
    assert [(line["text"], line["duration"]) for line in lines] == [(text, 0.2) for text in texts]
    for line in lines:
        samples, rate = read_wav(Path("out", line["audio"]))
        assert rate == 16_000
        np.testing.assert_allclose(samples, voice + len(line["text"]) / 100, atol=1e-4)
    fastnn("speak", texts[0], *served, "--reference-audio=voice.wav", "--reference-text=Hello")
    assert Path("speech.wav").read_bytes() == Path("out", lines[0]["audio"]).read_bytes()


def test_two_runs_of_speech_never_share_a_folder(fastnn, parrots):
    def speak(name):
        flags = ["--task=text-to-speech", "--url", parrots.grpc_url, "--model=spark", "-o", name]
        voice = ["--option=reference_audio=voice.wav", "--option=reference_text=Hello"]
        return fastnn("predict", "lines.txt", *flags, *voice)

    write_wav([AudioChunk(torch.ones(3200) / 4, 16_000)], "voice.wav")
    Path("lines.txt").write_text("One.")
    assert [speak(name).code for name in ("a.en.jsonl", "a.de.jsonl", "a.en.jsonl")] == [0, 0, 0]
    assert {path.name for path in Path().glob("*_files")} == {"a.en_files", "a.de_files"}
    assert "files of another run" in speak("a.en.jsonl.gz").failure()


def test_a_line_without_audio_is_named(parrots):
    silent = TextToSpeechProcessor(inputs={"reference_wav": [0.0], "reference_text": "Hello"})
    with (
        FastNNClient(parrots.grpc_url, "spark") as client,
        pytest.raises(InputError, match="example 0: the model gave no audio"),
    ):
        predict(client, ["Hi"], silent)


@pytest.mark.full
def test_t5_gives_the_bleu_of_transformers_own_generate(fastnn, shared_data):
    files = (shared_data / f"wmt17-en-de/newstest2017.{language}" for language in ("en", "de"))
    english, german = (file.read_text("utf-8").split("\n")[:6] for file in files)
    data = write_lines({"en": en, "de": de} for en, de in zip(english, german, strict=True))
    model, flags = "google-t5/t5-small", [f"--option=template={TEMPLATE}", "--label-column=de"]
    report = json.loads(fastnn("eval", data, "--model", model, *flags, "--json").out)
    texts = [text for text, *_ in greedy(model, (TEMPLATE.format(en=en) for en in english), 256)]
    assert report["metrics"]["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, [german]).score)


@pytest.mark.full
def test_whisper_scores_the_bundled_voice_in_two_commands(fastnn):
    pytest.importorskip("piper", reason="needs the [tts] extra")
    lines = ["The morning train was late.", "We walked along the river.", "Then we had coffee."]
    Path("lines.txt").write_text("\n".join(lines))
    assert fastnn("predict", "lines.txt", "--model", "tts", "-o", "out/manifest.jsonl").code == 0
    run = fastnn("eval", "out/manifest.jsonl", "--model", "openai/whisper-tiny", "--json")
    assert json.loads(run.out)["metrics"]["wer"] < 30  # the voice is random, and cannot be seeded
