"""Tiny random checkpoints, and toy models with the signatures of other people's servers."""

import json
import shutil
import string
from pathlib import Path

import numpy as np
import torch
import transformers
from text.tiny_checkpoints import sentence
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

POSITIONS = 32
RATE = 16_000
WAV = "WAV FP32 -1", "WAV_LENS INT32 1"
TRANSCRIPTS = "TRANSCRIPTS STRING 1"


def causal_tokenizer(adds_start=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([sentence(200, 0)], trainer)
    if adds_start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


def save_causal(folder):
    """Its tokenizer adds the start token, as Llama's does."""
    tokenizer = causal_tokenizer(adds_start=True)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": POSITIONS}
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_ctc(folder):
    """With group norm, as wav2vec2-base has, so that padding would change its answers."""
    folder.mkdir()
    vocabulary = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(vocabulary)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    config = transformers.Wav2Vec2Config(
        vocab_size=len(vocabulary),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8, 8),
        conv_kernel=(40, 19),
        conv_stride=(20, 16),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.5,
    )
    torch.manual_seed(0)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)


def bigram_logits(tokens):
    return np.random.default_rng(0).normal(0, 3, (tokens, tokens)).astype(np.float32)


def tones(pitches, rate=RATE, seconds=0.4):
    """A tone for each pitch, in hundreds of hertz, with a pause after it."""
    time = np.arange(round(seconds * rate)) / rate
    pause = np.zeros(round(0.3 * rate))
    parts = [part for pitch in pitches for part in (np.sin(200 * np.pi * pitch * time), pause)]
    return np.concatenate(parts).astype(np.float32) / 2


def _write(folder, code, inputs, output, *settings):
    """A tensor is written `"name TYPE dim dim"`, with `?` after the name if it is optional."""
    (folder / "1").mkdir(parents=True)
    lines = list(settings)
    if code:
        shutil.copy(Path(__file__).parent / "models" / f"{code}.py", folder / "1" / "model.py")
        lines.append('backend: "python"')
    for kind, tensor in [*(("input", one) for one in inputs), ("output", output)]:
        name, datatype, *dims = tensor.split()
        lines.append(
            f'{kind} {{ name: "{name.rstrip("?")}" data_type: TYPE_{datatype} '
            f"dims: [{', '.join(dims)}] {'optional: true' * name.endswith('?')} }}"
        )
    (folder / "config.pbtxt").write_text("\n".join(lines))


def write_text_toys(repository, checkpoint):
    logits, asks = "context_logits FP32 -1 -1", "return_context_logits? BOOL 1"
    batches, decoupled = "max_batch_size: 8", "model_transaction_policy { decoupled: true }"
    ids = "input_ids INT32 -1", "input_lengths INT32 1", "request_output_len INT32 1", asks
    text = "text_input STRING 1", "max_tokens INT32 1", "stop_words? STRING -1", asks
    vllm = "text_input STRING 1", "sampling_parameters? STRING 1"
    _write(repository / "tensorrt_llm", "bigrams", ids, logits, batches, decoupled)
    _write(repository / "tensorrt_llm_bls", "bigrams", text, logits, batches)
    _write(repository / "vllm", "bigrams", vllm, "text_output STRING -1", decoupled)
    for name in ("tensorrt_llm", "tensorrt_llm_bls", "vllm"):
        shutil.copy(checkpoint / "tokenizer.json", repository / name)
        np.save(repository / name / "table.npy", bigram_logits(300))


def write_speech_toys(repository):
    batches = "max_batch_size: 8"
    stateful = "sequence_batching { oldest { max_candidate_sequences: 8 } }"
    half = "WAV FP16 -1", WAV[1]
    _write(repository / "sherpa", "tones", WAV, TRANSCRIPTS, batches)
    _write(repository / "whisper", "tones", [*WAV, "TEXT_PREFIX STRING 1"], TRANSCRIPTS, batches)
    _write(repository / "sherpa_step", "tones", half, TRANSCRIPTS, batches, stateful)
    _write(repository / "wenet_step", "tones", WAV, TRANSCRIPTS, batches, stateful)
    maps = [f'input_map {{ key: "{name}" value: "{name}" }}' for name in ("WAV", "WAV_LENS")]
    maps.append('output_map { key: "TRANSCRIPTS" value: "TRANSCRIPTS" }')
    step = f'step {{ model_name: "wenet_step" model_version: -1 {" ".join(maps)} }}'
    ensemble = f'platform: "ensemble" ensemble_scheduling {{ {step} }}'
    _write(repository / "wenet_streaming", None, WAV, TRANSCRIPTS, batches, ensemble)
