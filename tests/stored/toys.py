"""A toy model for each task, which is the same on every machine.

Versions 1 and 2 look like exports of format 2, with other answers, tokenizers and label orders.
The samples were made with these, so change nothing that exists: add to it.
"""

import hashlib
import json
import shutil
from pathlib import Path

from text.tiny_checkpoints import bert_tokenizer

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["anna", "bob", "river", "city", "good", "bad", "film", "the", "in", "of", "who", "works"]
CLASSES, TAGS = ["cat", "dog", "bird"], ["O", "B-PER", "I-PER"]

IDS = "input_ids INT64 -1", "attention_mask INT64 -1"
PIXELS = ("pixel_values FP32 3 -1 -1",)
# By name: the task, the inputs, the outputs and the checkpoint's class.
TOYS = {
    "classifier": ("text-classification", IDS, ["logits FP32 3"], "BertForSequenceClassification"),
    "tagger": ("token-classification", IDS, ["logits FP32 -1 3"], "BertForTokenClassification"),
    "answerer": (
        "question-answering",
        IDS,
        ["start_logits FP32 -1", "end_logits FP32 -1"],
        "BertForQuestionAnswering",
    ),
    "embedder": ("embedding", IDS, ["last_hidden_state FP32 -1 4"], "BertModel"),
    "predictor": (
        "language-modeling",
        IDS,
        ["token_logprobs FP32 -1", "token_is_greedy BOOL -1"],
        "GPT2LMHeadModel",
    ),
    "viewer": ("image-classification", PIXELS, ["logits FP32 3"], "ViTForImageClassification"),
    "detector": (
        "object-detection",
        PIXELS,
        ["boxes FP32 3 4", "labels INT64 3", "scores FP32 3"],
        "YolosForObjectDetection",
    ),
    "listener": (
        "speech-recognition",
        ["WAV FP32 -1"],
        ["TRANSCRIPTS STRING 1"],
        "WhisperForConditionalGeneration",
    ),
    "writer": (
        "text-generation",
        ["text_input STRING 1", "max_tokens INT32 1", "stop_words? STRING -1"],
        ["text_output STRING 1"],
        None,
    ),
}
FAMILIES = "Bert", "GPT2", "ViT", "Yolos", "Whisper"
# Format 2 knows a tokenizer by its vocabulary and its ids for this text.
PROBE = " The naïve Café's 1,234 UNBELIEVABLY  odd résumés:\n東京, Привет 🙂"


def tokenizer(version=1):
    return bert_tokenizer(
        [*SPECIALS, *(WORDS if version == 1 else WORDS[::-1])],
        model_max_length=32,
        bos_token="[CLS]",
        model_input_names=["input_ids", "attention_mask"],
    )


def write_toys(repository):
    for name, (_, inputs, outputs, _) in TOYS.items():
        lines = [f'name: "{name}"', 'backend: "python"', "version_policy { all {} }"]
        lines.append(f"max_batch_size: {0 if name == 'writer' else 8}")
        for kind, tensors in (("input", inputs), ("output", outputs)):
            lines += [f"{kind} {{ {_declared(*tensor.split())} }}" for tensor in tensors]
        for version in (1, 2, 3) if name == "detector" else (1, 2):
            (folder := Path(repository, name, str(version))).mkdir(parents=True)
            shutil.copy(Path(__file__).with_name("toy_model.py"), folder / "model.py")
            if record := _record(name, version, folder):
                key, value = f"fastnn_version_{version}", json.dumps(json.dumps(record))
                lines.append(f'parameters {{ key: "{key}" value {{ string_value: {value} }} }}')
        Path(repository, name, "config.pbtxt").write_text("\n".join(lines))


def _declared(name, datatype, *dims):
    tensor = f'name: "{name.rstrip("?")}" data_type: TYPE_{datatype} dims: [{", ".join(dims)}]'
    return tensor + " optional: true" * name.endswith("?")


def _record(name, version, folder):
    """What the config says of a version. Of detector 3 and writer 1 it says nothing."""
    task, inputs, _, architecture = TOYS[name]
    record = {"task": task, "checkpoint": f"training/{name}-{version}"}
    if (name, version) in (("detector", 3), ("writer", 1)):
        return None
    if architecture is None:
        return record

    labels = TAGS if name == "tagger" else CLASSES
    config = {
        "model_type": next(filter(architecture.startswith, FAMILIES)).lower(),
        "architectures": [architecture],
        "id2label": dict(enumerate(labels if version == 1 else labels[::-1])),
    }
    settings = {"config.json": config}
    (checkpoint := folder / "checkpoint").mkdir()
    if inputs == PIXELS:
        settings["preprocessor_config.json"] = {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": 4, "width": 3 + version},
            "do_normalize": False,
        }
    if inputs == IDS:
        (own := tokenizer(version)).save_pretrained(checkpoint)
        state = json.dumps([own.encode(PROBE), own.get_vocab()], sort_keys=True)
        record["tokenizer"] = hashlib.sha256(state.encode()).hexdigest()[:32]
    for file, content in settings.items():
        (checkpoint / file).write_text(json.dumps(content))
    record |= {"format": 2, "architecture": architecture, "weights": str(version) * 32}
    record["settings"] = settings
    (folder / "fastnn.json").write_text(json.dumps(record))
    return {**record, "folder": str(folder)}
