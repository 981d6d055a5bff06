"""A served model for lm-evaluation-harness. Importing this registers it there as `triton`."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError, require_extra
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._runs.prediction import iter_predictions
from fastnn_client._runs.progress import progress_bar
from fastnn_client.processors.building import knows_checkpoint
from fastnn_client.processors.served_checkpoint import load_for_model
from fastnn_client.processors.text.language_modeling import (
    LanguageModelingProcessor,
    Likelihood,
    require_scoring_model,
)

require_extra("lm-eval", "TritonLM", "lm_eval")

# The harness lists its own models only if it finds none registered, so they go first.
import lm_eval.models.utils as harness  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402

__all__ = ["TritonLM"]

_MAX_GENERATED = 256  # the harness's default
_CLIENT_OPTIONS = ("timeout", "client_type", "tls", "retries")
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "seed")

logger = logging.getLogger(__name__)


@register_model("triton")
class TritonLM(TemplateLM):  # type: ignore[misc]
    """Runs the harness's tasks on a served model: `simple_evaluate(TritonLM(client), tasks=...)`.

    Scoring takes a model that `LanguageModelingProcessor` takes, and generating one that
    `client.generate` takes.

    Args:
        client: The model's client.
        checkpoint: Where the tokenizer comes from. Left out, the one that the model records.
        generation_client: The client for `generate_until`, where another model generates.
        max_length: The most tokens that the model reads at once. Left out, its limit.
        concurrency: How many requests are in flight. Left out, as for `predict`.
        batch_tokens: The most tokens in a scoring request. Left out, as for `predict`.
        trust_remote_code: Allow the checkpoint's own Python code to run.
        progress: Show a progress bar, on a terminal or in a notebook.
        add_bos_token: As in the harness's `hf` backend: whether a text gets the start token.
        think_end_token: Likewise: the text, or the id, after which a model's answer begins.
        enable_thinking: Likewise: given to the chat template.
        chat_template_args: Likewise.
    """

    def __init__(
        self,
        client: FastNNClient,
        *,
        checkpoint: str | None = None,
        generation_client: FastNNClient | None = None,
        max_length: int | None = None,
        concurrency: int | None = None,
        batch_tokens: int | None = None,
        trust_remote_code: bool = False,
        progress: bool = True,
        add_bos_token: bool | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise InputError("enable_thinking needs think_end_token, which ends the reasoning")
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_options = {**(chat_template_args or {}), **thinking}
        self._add_bos_token, self._think_end_token = add_bos_token, think_end_token
        self.client, self.generation_client = client, generation_client or client
        self._checkpoint = checkpoint
        self._options: dict[str, Any] = {
            "max_length": max_length,
            "trust_remote_code": trust_remote_code,
        }
        self._concurrency, self._batch_tokens, self._progress = concurrency, batch_tokens, progress

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> "TritonLM":
        """Build it from `--model_args url=...,model=...`. The harness's batch size is not used."""
        options = dict(arg_dict)
        if not {"url", "model"} <= options.keys():
            raise InputError("name the served model: --model_args url=HOST:PORT,model=NAME")
        url, name = options.pop("url"), str(options.pop("model"))
        shared = {key: options.pop(key) for key in _CLIENT_OPTIONS if key in options}
        for unused in "batch_size", "max_batch_size", "device":  # the run and the server choose
            options.pop(unused, None)
        if "tokenizer" in options:
            options["checkpoint"] = options.pop("tokenizer")
        client = FastNNClient(url, name, options.pop("model_version", None), **shared)
        if generator := options.pop("generation_model", None):
            options["generation_client"] = FastNNClient(url, str(generator), **shared)
        known = [*inspect.signature(cls).parameters][1:]
        if unknown := options.keys() - known:
            listed = ", ".join(
                [
                    "url",
                    "model",
                    "model_version",
                    "generation_model",
                    "tokenizer",
                    *_CLIENT_OPTIONS,
                    *known,
                ]
            )
            raise InputError(f"--model_args {min(unknown)} is none of {listed}")
        return cls(client, **options)

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> "TritonLM":
        """As `create_from_arg_obj`, from the flag's text."""
        from lm_eval.utils import simple_parse_args_string

        return cls.create_from_arg_obj(simple_parse_args_string(arg_string))

    @cached_property
    def _model(self) -> ServedModel:
        return ServedModel.of(self.client)

    @cached_property
    def _processor(self) -> LanguageModelingProcessor:
        kind, model = LanguageModelingProcessor, self._model
        if not self._knows_tokenizer:
            raise InputError(
                f"the config of model {model.name!r} records no checkpoint: name the "
                "Hub id or the folder that holds its tokenizer with checkpoint="
            )
        if "input_ids" not in model.inputs:  # a model that only generates has a tokenizer too
            return load_for_model(kind, model, self._checkpoint, self._options)
        return kind.from_client(model, checkpoint=self._checkpoint, **self._options)

    @property
    def _knows_tokenizer(self) -> bool:
        return bool(self._checkpoint) or knows_checkpoint(self._model)

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer. Generating needs none, so it may be `None`."""
        return self._processor.tokenizer if self._knows_tokenizer else None

    @property
    def tokenizer_name(self) -> str:
        """Tells the harness's caches of prompts apart."""
        return str(self._processor.tokenizer.name_or_path).replace("/", "__")

    @property
    def eot_token_id(self) -> int:
        """The end token."""
        return int(self._processor.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        """The token that a text without context follows."""
        return self._processor.start_token_id

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        """A text's tokens. One that spells the start token, as a chat does, gets no second."""
        tokenizer = self._processor.tokenizer
        if add_special_tokens is None and string.startswith(tokenizer.decode(self.prefix_token_id)):
            add_special_tokens = False
        special = self._add_bos_token if add_special_tokens is None else add_special_tokens
        ids = list(tokenizer.encode(string, add_special_tokens=special is not False, verbose=False))
        lacks_start = special and self._add_bos_token and ids[:1] != [self.prefix_token_id]
        return [self.prefix_token_id, *ids] if lacks_start else ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The prompt for a chat, by the tokenizer's template."""
        render = partial(
            self._processor.tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_options,
        )
        try:
            return str(render(chat_history))
        except TemplateError:
            logger.warning("The chat template refuses a system message, so it is left out")
            return str(render([one for one in chat_history if one["role"] != "system"]))

    def loglikelihood(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        if self._template_options.get("enable_thinking"):
            raise InputError("enable_thinking suits only tasks that generate, and this one scores")
        require_scoring_model(self._model)
        return list(super().loglikelihood(requests, disable_tqdm=True))

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        examples = [{"context_ids": context, "input_ids": ids} for _, context, ids in requests]
        answers = []
        for result, (key, _, _) in zip(self._score(examples), requests, strict=True):
            answers.append((result.logprob, result.is_greedy))
            self.cache_hook.add_partial("loglikelihood", key, answers[-1])
        return answers

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        """The log-probability of each whole text."""
        require_scoring_model(self._model)
        start = [self.prefix_token_id]
        examples = [
            {"context_ids": start, "input_ids": self.tok_encode(request.args[0])}
            for request in requests
        ]
        answers = []
        for result, request in zip(self._score(examples), requests, strict=True):
            answers.append(result.logprob)
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, result.logprob)
        return answers

    def _score(self, examples: Iterable[Mapping[str, Any]]) -> Iterator[Likelihood]:
        pairs = iter_predictions(
            self.client,
            examples,
            self._processor,
            concurrency=self._concurrency,
            batch_tokens=self._batch_tokens,
            progress=self._progress,
        )
        with closing(pairs):
            yield from (result for _, result in pairs)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """The text that follows each context, up to its first stop string."""
        client = self.generation_client
        if not any(declared.datatype == "BYTES" for declared in client.spec.inputs):
            raise InputError(
                f"this task generates text, and model {client.model_name!r} only scores it: give "
                "TritonLM a generation_client too (generation_model=NAME in --model_args)"
            )
        groups = defaultdict(list)  # generate_many takes one set of options
        for number, request in enumerate(requests):
            groups[repr(request.args[1])].append(number)
        answers, thoughts_end = [""] * len(requests), self._think_end_token
        if str(thoughts_end).isdigit():
            thoughts_end = self._processor.tokenizer.decode(int(str(thoughts_end)))
        with progress_bar("Generating", len(requests), self._progress) as advance:
            for numbers in groups.values():
                options = _generate_options(requests[numbers[0]].args[1], client.spec)
                stops = options["stop"]
                if thoughts_end:  # the reasoning may hold the stop strings
                    options["stop"] = []
                prompts = (
                    self._prompt(requests[n].args[0], options["max_tokens"]) for n in numbers
                )
                with closing(client.generate_many(prompts, self._concurrency, **options)) as done:
                    for completion, n in zip(done, numbers, strict=True):
                        # Some backends leave the stop string in.
                        answers[n] = harness.postprocess_generated_text(
                            completion.text, stops, thoughts_end
                        )
                        self.cache_hook.add_partial("generate_until", requests[n].args, answers[n])
                        advance(1)
        return answers

    def _prompt(self, context: str, generated: int) -> str:
        """The text from which the server's tokenizer gets one start token, if any is due."""
        if not self._knows_tokenizer:
            return context
        tokenizer, text = self._processor.tokenizer, self._fitted(context, generated)
        start = tokenizer.bos_token or ""
        server_adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        if not server_adds_start:
            return start + text.removeprefix(start) if self._add_bos_token else text
        if self._add_bos_token is False and not text.startswith(start):
            raise InputError("add_bos_token=False cannot be followed: the server adds the token")
        return text.removeprefix(start)

    def _fitted(self, context: str, generated: int) -> str:
        """The context, cut on the left to leave room for the answer, as the harness cuts it."""
        limit = self._processor.max_length
        if (room := limit - generated) < 2:
            raise InputError(f"max_gen_toks is {generated}, but the model takes {limit} tokens")
        ids = self.tok_encode(context)
        if len(ids) <= room:
            return context
        logger.warning("A context of %d tokens is cut to its last %d", len(ids), room)
        # The server tokenizes the text anew, and may add its start token or split the first word.
        while (
            len(self.tok_encode(context := self._processor.tokenizer.decode(ids[-room:])))
            + generated
            > limit
        ):
            room -= 1
        return context


def _generate_options(given: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """The keywords of `generate` for a task's `generation_kwargs`."""
    asked = dict(harness.normalize_gen_kwargs(dict(given), _MAX_GENERATED))
    options = {name: asked.pop(name) for name in _SAMPLING_OPTIONS if name in asked}
    if asked.pop("do_sample"):
        options.setdefault("temperature", 1.0)
    elif spec.parameters.get("fastnn_decoding") == "checkpoint" and "num_beams" not in asked:
        options = {}  # it keeps its beams, as under the harness's own backend
    else:  # these would mean nothing, and not every model takes them
        options = {"temperature": 0.0}
    options["max_tokens"] = asked.pop("max_gen_toks")
    options["stop"] = [word for word in asked.pop("until") if word]
    if asked.get("num_beams") == 1:
        del asked["num_beams"]
    if asked:
        raise InputError(f"TritonLM cannot pass on the generation option {min(asked)}")
    return options
