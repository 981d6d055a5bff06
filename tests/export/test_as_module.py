"""`as_module()` in place of the local model, in the tools that training scripts use."""

import copy
import inspect
import pickle

import datasets
import numpy as np
import pytest
import torch
import transformers as hf
from server_watch import watched
from serving.repositories import QUICKLY
from text.tiny_checkpoints import SENTIMENTS, TAGS, save_checkpoint, sentence, wordpiece_tokenizer

from fastnn_client import FastNNClient, InputError, LocalTriton, export_model

TOKENIZER = wordpiece_tokenizer()
TEXTS = [sentence(3 + number, number) for number in range(7)]
MODELS = {
    "classes": ("BertForSequenceClassification", SENTIMENTS),
    "tags": ("BertForTokenClassification", TAGS),
    "spans": ("BertForQuestionAnswering", None),
}
CAUSAL = {"gpt": hf.GPT2LMHeadModel, "llama": hf.LlamaForCausalLM}
TASKS = {"llama": "language-modeling"}  # it gives each token's log-probability, the other logits
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
IDS = {"input_ids": torch.tensor([[2, 9, 8, 3], [2, 7, 3, 0]])}
TOKENS = torch.tensor([[-100, 9, 8, 3], [2, 7, -100, -100]])
SOUND = {
    "input_values": torch.linspace(-1, 1, 8000).view(2, -1),
    "attention_mask": (torch.arange(4000) < torch.tensor([[4000], [2500]])).long(),
}
BOXES = [{"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}]
LOSSES = {
    "regression": ("BertForSequenceClassification", {"num_labels": 1}, IDS, torch.tensor([0.5, 2])),
    "several": ("BertForSequenceClassification", {}, IDS, torch.tensor([[1.0, 0], [1, 1]])),
    "masked": ("BertForMaskedLM", {"vocab_size": 10}, IDS, TOKENS),
    "ctc": ("Wav2Vec2ForCTC", {"conv_dim": [4] * 7}, SOUND, TOKENS),
    "boxes": ("YolosForObjectDetection", {}, {"pixel_values": torch.ones(1, 3, 32, 32)}, BOXES),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("modules")
    local = {name: save_checkpoint(root / name, *MODELS[name]) for name in MODELS}
    for name in MODELS:
        export_model(root / name, root / "models")
    for name, kind in CAUSAL.items():
        local[name] = kind(kind.config_class(**SIZES, vocab_size=len(TOKENIZER))).eval()
        export_model(local[name], root / "models", name=name, task=TASKS.get(name))
    for name, (class_name, settings, batch, _) in LOSSES.items():
        kind = getattr(hf, class_name)
        local[name] = kind(kind.config_class(**SIZES, **settings)).eval()
        export_model(local[name], root / "models", name=name, example=batch, free_axes={})
    with watched(LocalTriton(root / "models", **QUICKLY)) as server:
        clients = {name: FastNNClient(server.grpc_url, name) for name in local}
        yield {name: (local[name], clients[name].as_module()) for name in local}
        for client in clients.values():
            client.close()


def labelled(name):
    for number, text in enumerate(TEXTS):
        row = {**TOKENIZER(text), "text": text}
        if name == "classes":
            yield row | {"label": number % 3}
        elif name == "tags":
            yield row | {"labels": [-100, *(token % 5 for token in row["input_ids"][1:])]}
        else:
            yield row | {"start_positions": 1, "end_positions": 1 + number % 3}


@pytest.mark.parametrize("name", MODELS)
def test_a_trainer_gives_the_same_loss_and_metrics(served, name, tmp_path):
    def metrics(found):
        return {"agreement": float((np.argmax(found.predictions, -1) == found.label_ids).mean())}

    collator = hf.DataCollatorForTokenClassification if name == "tags" else None
    data = datasets.Dataset.from_list(list(labelled(name)))
    arguments = hf.TrainingArguments(
        tmp_path, report_to=[], use_cpu=True, per_device_eval_batch_size=3, disable_tqdm=True
    )
    local, remote = (
        hf.Trainer(
            model,
            arguments,
            data_collator=(collator or hf.DataCollatorWithPadding)(TOKENIZER),
            compute_metrics=metrics,
        )
        for model in served[name]
    )
    expected, found = local.evaluate(data), remote.evaluate(data)
    for key in ("eval_loss", "eval_agreement"):
        assert found[key] == pytest.approx(expected[key], rel=1e-4)
    unlabelled = data.select_columns(list(TOKENIZER("a")))
    predictions = (trainer.predict(unlabelled).predictions for trainer in (remote, local))
    np.testing.assert_allclose(*predictions, atol=1e-3)


@pytest.mark.parametrize("name", CAUSAL)
def test_a_trainer_gives_the_same_loss_for_a_causal_model(served, name, tmp_path):
    rows = [TOKENIZER(text, return_token_type_ids=False) for text in TEXTS]
    arguments = hf.TrainingArguments(tmp_path, report_to=[], use_cpu=True, disable_tqdm=True)
    collator = hf.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    expected, found = (hf.Trainer(m, arguments, collator).evaluate(rows) for m in served[name])
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("task", "name"),
    [("text-classification", "classes"), ("ner", "tags"), ("feature-extraction", "classes")],
)
def test_a_pipeline_gives_the_same_answers(served, task, name):
    def rounded(value):
        if isinstance(value, dict):
            return {key: rounded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(rounded, value))
        return pytest.approx(value, abs=1e-3) if isinstance(value, float | np.floating) else value

    local, remote = (hf.pipeline(task, model, tokenizer=TOKENIZER) for model in served[name])
    for size in (1, 3):
        assert remote(TEXTS, batch_size=size) == rounded(local(TEXTS, batch_size=size))
    assert MODELS[name][0] in repr(remote)


def test_it_is_called_and_read_as_the_local_model_is(served, caplog):
    local, module = served["classes"]
    assert list(inspect.signature(module.forward).parameters)[:4] == [
        *TOKENIZER.model_input_names[:1],
        "attention_mask",
        "token_type_ids",
        "labels",
    ]
    assert type(module.config) is hf.BertConfig and module.config.label2id["Positive"] == 2
    ids, labels = torch.tensor([[2, 9, 8, 3]]), torch.tensor([1])
    expected, outputs = local(ids, labels=labels), module(ids, labels=labels)
    torch.testing.assert_close(outputs[:], expected[:], atol=1e-4, rtol=0)
    assert outputs[0] is outputs.loss and outputs[1] is outputs["logits"] is outputs.logits
    assert pickle.loads(pickle.dumps(outputs)).loss == outputs.loss
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        (logits,) = twin(ids, token_type_ids=None, return_dict=False)
        assert torch.equal(logits, outputs.logits)
        twin.client.close()
    assert module(ids).loss is None and not caplog.text
    assert module(ids, labels=torch.tensor([7])).loss is None and "gives no loss" in caplog.text


def test_positions_that_the_export_lacks_are_refused_also_in_a_trainer(served, tmp_path):
    rows = [{"input_ids": [5, 6], "position_ids": [3, 4], "labels": [5, 6]}]
    arguments = hf.TrainingArguments(tmp_path, report_to=[], use_cpu=True, disable_tqdm=True)
    with pytest.raises(InputError, match="without the input position_ids"):
        hf.Trainer(served["gpt"][1], arguments).evaluate(datasets.Dataset.from_list(rows))


@pytest.mark.full
def test_a_lightning_validation_step_gives_the_same_loss(served):
    lightning = pytest.importorskip("lightning")

    class Validation(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def validation_step(self, batch):
            self.log("loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    rows = [{k: v for k, v in row.items() if k != "text"} for row in labelled("classes")]
    loader = torch.utils.data.DataLoader(rows, 3, collate_fn=hf.DataCollatorWithPadding(TOKENIZER))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    expected, found = (trainer.validate(Validation(m), loader)[0] for m in served["classes"])
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_that_of_the_local_model(served, name):
    _, _, batch, labels = LOSSES[name]
    expected, found = (model(**batch, labels=labels).loss for model in served[name])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
