"""Small tokenizers and randomly initialised checkpoints, built without a download."""

import random
import string
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

WORDS = ["the", "a", "of", "in", "river", "city", "paris", "london", "anna", "bob", "works"]
WORDS += ["lives", "flows", "good", "bad", "film", "who", "what"]
SENTIMENTS = ["Negative", "Neutral", "Positive"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
MAX_LENGTH = 64
PAIR = "[CLS] $A [SEP] $B:1 [SEP]:1"


def sentence(words, seed):
    """Known words, with some that split into several tokens."""
    return " ".join(random.Random(seed).choices([*WORDS, "zurich", "seine", ","], k=words))


def bert_tokenizer(tokens, **options):
    """BERT's tokenizer with this vocabulary. Only a file is taken by transformers 4 and 5 alike."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
        return transformers.BertTokenizerFast(str(Path(folder, "vocab.txt")), **options)


def wordpiece_tokenizer(**options):
    letters = [*string.ascii_lowercase, *string.digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *".,?'"]
    tokens = dict.fromkeys([*tokens, *(f"##{letter}" for letter in letters)])
    return bert_tokenizer(tokens, **{"model_max_length": MAX_LENGTH, **options})


def _trained(splitter, alphabet, options):
    specials = ["[CLS]", "[PAD]", "[SEP]"]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=specials, show_progress=False, initial_alphabet=alphabet
    )
    backend.train_from_iterator([sentence(200, 0), string.printable], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair=PAIR, special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=MAX_LENGTH,
        **dict(zip(("cls_token", "pad_token", "sep_token"), specials, strict=True)),
        **options,
    )


def byte_level_tokenizer(**options):
    """Like GPT-2's: tokens hold their leading space, and a character may be several tokens."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return _trained(splitter, pre_tokenizers.ByteLevel.alphabet(), options)


def metaspace_tokenizer(**options):
    """Like SentencePiece: words run from space to space."""
    return _trained(pre_tokenizers.Metaspace(), [], options)


def pil_image_processor(family, **settings):
    """The image processor that needs no torchvision. Its name gained a suffix in transformers 5."""
    suffix = "" if transformers.__version__.startswith("4.") else "Pil"
    return getattr(transformers, f"{family}ImageProcessor{suffix}")(**settings)


def save_checkpoint(folder, model_class, labels=None, seed=0, **settings):
    """Save a two-layer BERT with its tokenizer, and return the model."""
    tokenizer = wordpiece_tokenizer()
    if labels:
        settings["id2label"] = dict(enumerate(labels))
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=MAX_LENGTH,
        initializer_range=0.5,  # large, so that its answers differ from text to text
        **settings,
    )
    torch.manual_seed(seed)
    model = getattr(transformers, model_class)(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def save_decoder(folder, model_class, tokenizer, pad_token_id):
    """Save a one-layer GPT-2 with this tokenizer, and return the model."""
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_embd=16,
        n_layer=1,
        n_head=2,
        n_positions=MAX_LENGTH,
        initializer_range=0.5,
        pad_token_id=pad_token_id,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = getattr(transformers, model_class)(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def run_locally(processor, model, examples, **options):
    """The results of a local model, through `process_batch` and `process_output_batch`."""
    results = []
    for batch in processor.process_batch(examples, **options):
        with torch.no_grad():
            results += processor.process_output_batch(model(**batch), batch)
    return results
