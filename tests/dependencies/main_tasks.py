"""Exports, serves and predicts with whatever releases are installed. Usage: main_tasks.py FOLDER"""

import string
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch
import transformers as hf
from PIL import Image
from serving.repositories import copy_bundled, copy_sample

from fastnn_client import FastNNClient, LocalTriton, export_model, predict, processors

TEXTS = ["a good film", "who made it, and where was it made?", "bad"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
TEXT = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.5,
}
PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype="u1"))
RESNET = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
DETR = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 5}
DETR |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
TASKS = {
    "text-classification": (hf.BertForSequenceClassification, TEXT, TEXTS),
    "token-classification": (hf.BertForTokenClassification, TEXT, TEXTS),
    "question-answering": (hf.BertForQuestionAnswering, TEXT, [("who?", text) for text in TEXTS]),
    "embedding": (hf.BertModel, TEXT, TEXTS),
    "language-modeling": (hf.LlamaForCausalLM, TEXT, TEXTS),
    "image-classification": (hf.ResNetForImageClassification, RESNET, [PICTURE]),
    "object-detection": (
        hf.DetrForObjectDetection,
        {**DETR, "backbone_config": hf.ResNetConfig(**RESNET, out_indices=[4])},
        [PICTURE],
    ),
}


def save(task, folder):
    kind, sizes, _ = TASKS[task]
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes)).eval()
    model.save_pretrained(folder)
    if sizes is TEXT:
        (folder / "vocab.txt").write_text("\n".join(WORDS))
        hf.BertTokenizerFast.from_pretrained(folder, bos_token="[CLS]").save_pretrained(folder)
    else:
        name = "Detr" if task == "object-detection" else "ViT"
        (folder / "preprocessor_config.json").write_text(
            f'{{"image_processor_type": "{name}ImageProcessor", '
            '"size": {"height": 64, "width": 64}}'
        )
    return model


def without_the_older_exporter():
    def export(*given, dynamo, export=torch.onnx.export, **options):
        assert dynamo, "removed"
        return export(*given, dynamo=True, **options)

    return mock.patch("torch.onnx.export", export)


def check_task(client, task, model, checkpoint):
    """The served outputs equal the model's on the processor's batches, and give a result each."""
    examples = TASKS[task][2]
    processor = type(processors.load_processor(task, checkpoint)).from_client(client)
    assert len(predict(client, examples, processor, progress=False)) == len(examples)
    for batch in processor.process_batch(examples):
        served = client.request(batch)
        expected = dict(model(**{spec.name: batch[spec.name] for spec in client.spec.inputs}))
        if task == "language-modeling":
            ids, mask = batch["input_ids"][:, 1:, None], batch["attention_mask"][:, 1:]
            expected = {"scores": expected["logits"].log_softmax(-1).gather(2, ids)[..., 0] * mask}
            served = {"scores": served["token_logprobs"][:, 1:] * mask}
        names = expected.keys() & set(served)
        assert names
        for name in names:
            torch.testing.assert_close(served[name], expected[name], rtol=1e-3, atol=1e-3)


def check_generation(client, model, checkpoint):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint)
    ids = tokenizer("a film", return_tensors="pt").input_ids
    whole = model.generate(ids, max_new_tokens=8, do_sample=False)[0]
    before, after = (tokenizer.decode(x, skip_special_tokens=True) for x in (ids[0], whole))
    assert "".join(client.generate("a film", max_tokens=8)) == after[len(before) :] != ""


def scores_of(server, name, examples, kind=processors.TextClassificationProcessor):
    with FastNNClient(server.http_url, name) as client:
        results = predict(client, examples, kind.from_client(client), progress=False)
    return torch.tensor([result.scores for result in results])


def check_shipping(root):
    base = hf.AutoModelForSequenceClassification.from_pretrained(root / "text-classification")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.eval().save_pretrained(root / "adapter")
    batch = hf.AutoTokenizer.from_pretrained(base.name_or_path)(
        TEXTS, padding=True, return_tensors="pt"
    )
    ways = {
        "fp16": {"dtype": "fp16", "with_tokenizer": True},
        "int8": {"quantize": "int8"},
        "kept": {"format": "transformers"},
    }
    for name, options in ways.items():
        export_model(root / "adapter", root / "shipped", name=name, **options)
    with LocalTriton(root / "shipped") as server:
        for name in (*ways, "fp16-text"):
            found, expected = scores_of(server, name, TEXTS), model(**batch).logits.softmax(1)
            torch.testing.assert_close(
                found, expected, rtol=0, atol=0.1 if name == "int8" else 0.01
            )


def check_timm(root):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    export_model("timm/resnet18.a1_in1k", root / "timm", name="timm")
    with LocalTriton(root / "timm") as server:
        found = scores_of(server, "timm", [PICTURE], processors.ImageClassificationProcessor)
    torch.testing.assert_close(found, model(prepare(PICTURE)[None]).softmax(1), rtol=0, atol=1e-4)


def main(root):
    ways = {"onnx": nullcontext, "torchscript": nullcontext}
    if torch.__version__ >= "2.13":
        ways["captured"] = without_the_older_exporter
    models = {task: save(task, root / task) for task in TASKS}
    for task in TASKS:
        for way, setting in ways.items():
            format = way.replace("captured", "onnx")
            with setting():
                export_model(root / task, root / "models", name=f"{task}-{way}", format=format)
    copy_bundled("llm", root / "models/llm", root / "language-modeling")
    copy_sample(2, root / "models/stored")
    with LocalTriton(root / "models") as server, torch.no_grad():
        for task, model in models.items():
            for way in ways:
                with FastNNClient(server.grpc_url, f"{task}-{way}") as client:
                    check_task(client, task, model, root / task)
        with FastNNClient(server.http_url, "llm") as client:
            check_generation(client, models["language-modeling"], root / "language-modeling")
        with FastNNClient(server.http_url, "stored") as client:
            processor = processors.TextClassificationProcessor.from_client(client)
            assert predict(client, ["good good"], processor, progress=False)[0].label == "positive"
        with FastNNClient(server.http_url, "text-classification-onnx") as client:
            batch = {"input_ids": torch.tensor([[2, 9, 3]]), "labels": torch.tensor([1])}
            losses = (m(**batch).loss for m in (client.as_module(), models["text-classification"]))
            torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main(root := Path(sys.argv[1]))
    check_shipping(root)
    if find_spec("timm"):
        check_timm(root)
