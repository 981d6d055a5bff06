"""Tiny checkpoints of many kinds. Each function saves one, and gives its own library's answers."""

import json
from functools import partial

import numpy as np
import peft
import sentence_transformers as st
import torch
import transformers as hf
from PIL import Image
from scoring.tiny_scorers import causal_tokenizer, save_ctc
from sentence_transformers.sentence_transformer import modules
from text.tiny_checkpoints import TAGS, byte_level_tokenizer, sentence, wordpiece_tokenizer

# The third is cut, and a byte-level tokenizer sees the spaces of the last.
TEXTS = [sentence(3, 0), sentence(11, 1), sentence(90, 2), f" {sentence(5, 3)}\n"]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
NOISE = np.random.default_rng(0)
PICTURES = [Image.fromarray(NOISE.integers(256, size=(n, 40, 3), dtype="u1")) for n in (30, 50)]
CLIPS = [{"array": NOISE.normal(size=n).astype("f4"), "sampling_rate": 16000} for n in (4000, 6000)]
LABELS = {0: "low", 1: "middle", 2: "high"}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"intermediate_size": 16, "initializer_range": 0.5, "max_position_embeddings": 66}
WORDPIECE = wordpiece_tokenizer()


def save(folder, class_name, tokenizer=WORDPIECE, sizes=TEXT, **settings):
    kind = getattr(hf, class_name) if isinstance(class_name, str) else class_name
    usual = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes | usual | settings)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def pipeline_scores(task, model, examples, **options):
    pipeline = hf.pipeline(task, model, **options)
    cut = {"truncation": True} if task == "text-classification" else {}
    ids = pipeline.model.config.id2label
    answers = (pipeline([example], top_k=len(ids), **cut)[0] for example in examples)
    by_name = ({one["label"]: one["score"] for one in answer} for answer in answers)
    return [[scores[ids[number]] for number in range(len(ids))] for scores in by_name]


def classifier(folder, family, examples=TEXTS, **options):
    save(folder, f"{family}ForSequenceClassification", **{"id2label": LABELS} | options)
    given = [x if isinstance(x, str) else {"text": x[0], "text_pair": x[1]} for x in examples]
    return examples, pipeline_scores("text-classification", str(folder), given)


def cross_encoder(folder, labels=1, **options):
    save(base := folder.with_suffix(".base"), "BertForSequenceClassification", num_labels=labels)
    st.CrossEncoder(str(base), **options).save(str(folder), create_model_card=False)
    return PAIRS, st.CrossEncoder(str(folder)).predict(PAIRS).reshape(len(PAIRS), -1)


def older_cross_encoder(folder):
    saved = {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}
    save(folder, "BertForSequenceClassification", num_labels=1, **saved)
    return PAIRS, st.CrossEncoder(str(folder)).predict(PAIRS)[:, None]


def sentence_model(folder, pooling, *layers, family="Bert", tokenizer=WORDPIECE, **options):
    save(base := folder.with_suffix(".base"), f"{family}Model", tokenizer)
    first = modules.Transformer(str(base), max_seq_length=options.pop("max_seq_length", None))
    pooling = modules.Pooling(16, pooling, include_prompt=options.pop("include_prompt", True))
    return st.SentenceTransformer(modules=[first, pooling, *(make() for make in layers)], **options)


def sentences(folder, *parts, **options):
    sentence_model(folder, *parts, **options).save(str(folder), create_model_card=False)
    return TEXTS, st.SentenceTransformer(str(folder)).encode(TEXTS)


def lora_model(folder, base_class, **settings):
    save(base := folder.with_suffix(".base"), base_class)
    model = hf.BertForSequenceClassification.from_pretrained(base, id2label=LABELS, **settings)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def lora_scores(model):
    with torch.no_grad():
        rows = (WORDPIECE(text, truncation=True, return_tensors="pt") for text in TEXTS)
        return [model(**row).logits[0].softmax(0) for row in rows]


def lora(folder):
    model = lora_model(folder, "BertModel")
    model.save_pretrained(folder)
    model.config.save_pretrained(folder)
    return TEXTS, lora_scores(model)


def causal(folder, class_name, **settings):
    tokenizer = causal_tokenizer(adds_start=True)
    model = save(folder, class_name, tokenizer, **settings)
    rows = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS[:2]]
    return TEXTS[:2], [-model(x, labels=x).loss.item() * (x.shape[1] - 1) for x in rows]


def tagger(folder):
    model = save(folder, "ElectraForTokenClassification", id2label=dict(enumerate(TAGS)))
    texts = ["anna lives in paris", "the river flows in london"]  # a token for each word
    best = (model(**WORDPIECE(text, return_tensors="pt")).logits[0].argmax(1) for text in texts)
    return texts, [[TAGS[number] for number in row[1:-1]] for row in best]


def answerer(folder):
    model, answers = save(folder, "AlbertForQuestionAnswering", embedding_size=8), []
    examples = [("who", "anna lives in paris"), ("what city", "the river flows in london")]
    for question, context in examples:
        words, given = context.split(), model(**WORDPIECE(question, context, return_tensors="pt"))
        starts, ends = (logits[0, -len(words) - 1 : -1] for logits in given.values())
        spans = [(i, j) for j in range(len(words)) for i in range(j + 1)]
        first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        answers.append(" ".join(words[first : last + 1]))
    return examples, answers


def pictures(folder, model, image_processor):
    model.save_pretrained(folder)
    image_processor.save_pretrained(folder)
    pipeline = {"image_processor": image_processor}
    return PICTURES, pipeline_scores("image-classification", str(folder), PICTURES, **pipeline)


def vit(folder, **settings):
    config = hf.ViTConfig(**TEXT, image_size=32, id2label=LABELS, **settings)
    settings = hf.ViTImageProcessorPil(size={"height": 32, "width": 32}, image_std=[0.1, 0.2, 0.3])
    return pictures(folder, hf.ViTForImageClassification(config), settings)


def convnext(folder):
    sizes = {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2, "initializer_range": 0.5}
    model = hf.ConvNextForImageClassification(hf.ConvNextConfig(**sizes, id2label=LABELS))
    return pictures(folder, model, hf.ConvNextImageProcessorPil(size={"shortest_edge": 24}))


def ctc(folder):
    save_ctc(folder)
    pipeline = hf.pipeline("automatic-speech-recognition", str(folder))
    return CLIPS, [pipeline(dict(clip))["text"] for clip in CLIPS]


NO_SEGMENTS = wordpiece_tokenizer(model_input_names=["input_ids", "attention_mask"])
LEFT = wordpiece_tokenizer(padding_side="left", truncation_side="left")
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
BART |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_position_embeddings": 64}
XLNET = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 8, "initializer_range": 0.5}
RELATIVE = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 40.0]}
LONG_ROPE = {"rope_parameters": ROPE, "original_max_position_embeddings": 32}
PROMPTS = {"prompts": {"query": "who: ", "document": "a: "}, "default_prompt_name": "query"}
DENSE, NORMALIZE = partial(modules.Dense, 16, 6), modules.Normalize

# For each task, and each kind: what saves it.
KINDS = {
    "text-classification": {
        "bert-pairs": partial(classifier, family="Bert", examples=PAIRS),
        "bert-cut-on-the-left": partial(classifier, family="Bert", tokenizer=LEFT),
        "multi-label": partial(
            classifier, family="Bert", problem_type="multi_label_classification"
        ),
        "regression": partial(
            classifier, family="Electra", problem_type="regression", id2label={0: "worth"}
        ),
        "roberta": partial(
            classifier, family="Roberta", tokenizer=byte_level_tokenizer(), type_vocab_size=1
        ),
        "deberta": partial(classifier, family="DebertaV2", pooler_hidden_size=16, **RELATIVE),
        "xlnet-segments": partial(
            classifier, family="XLNet", examples=PAIRS, tokenizer=LEFT, sizes=XLNET
        ),
        "bart": partial(
            classifier, family="Bart", tokenizer=NO_SEGMENTS, sizes=BART, eos_token_id=3
        ),
        "gpt2-segments": partial(classifier, family="GPT2", examples=PAIRS),
        "long-rope": partial(classifier, family="Phi3", tokenizer=NO_SEGMENTS, **LONG_ROPE),
        "cross-encoder": partial(cross_encoder, activation_fn=torch.nn.Sigmoid(), max_length=20),
        "cross-encoder-of-three": partial(cross_encoder, labels=3),
        "older-cross-encoder": older_cross_encoder,
        "lora": lora,
    },
    "embedding": {
        "unscaled": lambda x: sentences(x, "mean", similarity_fn_name="dot", max_seq_length=20),
        "dense": lambda x: sentences(x, "cls", DENSE, partial(modules.LayerNorm, 6), NORMALIZE),
        "residual": lambda x: sentences(x, "max", NORMALIZE, partial(DENSE, use_residual=True)),
        "two-poolings": lambda x: sentences(x, ["mean", "cls"], modules.Dropout, **PROMPTS),
        "cut-after-scaling": lambda x: sentences(x, "weightedmean", NORMALIZE, truncate_dim=5),
        "unpooled-prompt": lambda x: sentences(
            x, "mean", NORMALIZE, include_prompt=False, **PROMPTS
        ),
        "last-token": lambda x: sentences(
            x, "lasttoken", NORMALIZE, family="Llama", tokenizer=byte_level_tokenizer()
        ),
    },
    "language-modeling": {
        "gpt2": partial(causal, class_name="GPT2LMHeadModel"),
        "windowed": partial(
            causal, class_name="MistralForCausalLM", sliding_window=4, num_key_value_heads=1
        ),
    },
    "token-classification": {"tagger": tagger},
    "question-answering": {"answerer": answerer},
    "image-classification": {
        "vit-multi-label": partial(vit, problem_type="multi_label_classification"),
        "convnext-cropped": convnext,
    },
    "speech-recognition": {"ctc": ctc},
}


class OwnHeadForSequenceClassification(hf.BertForSequenceClassification):
    pass


def extra_weights(folder):
    model = save(folder, "BertForSequenceClassification")
    model.projection = torch.nn.Linear(16, 16)
    model.save_pretrained(folder)


def own_code(folder):
    save(folder, "BertModel")
    edit(folder / "config.json", architectures=["JinxModel"], auto_map={"AutoModel": "x.JinxModel"})


def edited_sentences(folder, file, **changes):
    sentence_model(folder, "mean", DENSE).save(str(folder), create_model_card=False)
    edit(folder / file, **changes)


def prompt_tuning(folder):
    save(base := folder.with_suffix(".base"), "GPT2LMHeadModel")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(hf.GPT2LMHeadModel.from_pretrained(base), config).save_pretrained(folder)


# For each kind: what saves it, and the name by which it is refused.
REFUSED = {
    "own-class": (
        partial(save, class_name=OwnHeadForSequenceClassification),
        "is a OwnHeadForSequenceClassification, which transformers .* with its own class",
    ),
    "extra-weights": (extra_weights, "weights projection.bias, projection.weight, which a Bert"),
    "no-filler": (
        partial(save, class_name="LlamaForSequenceClassification", pad_token_id=None),
        "no padding token is defined",
    ),
    "own-code": (own_code, "--trust-remote-code"),
    "unknown-module": (
        lambda x: sentences(x, "mean", partial(modules.Pooling, 16)),
        "the module Pooling of sentence-transformers",
    ),
    "unknown-setting": (
        partial(edited_sentences, file="sentence_bert_config.json", query_length=8),
        "query_length=8",
    ),
    "unknown-activation": (
        partial(edited_sentences, file="2_Dense/config.json", activation_function="my.Swish"),
        "my.Swish",
    ),
    "dense-after-an-unpooled-prompt": (
        lambda x: sentences(x, "mean", DENSE, include_prompt=False, **PROMPTS),
        "has Dense, .* with the prompt pooled too",
    ),
    "prompt-tuning": (prompt_tuning, "PROMPT_TUNING adapter cannot be merged"),
}
