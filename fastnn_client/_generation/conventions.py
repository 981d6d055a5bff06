"""The conventions of the known text and speech backends, as data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from fastnn_client._protocol.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class TextConvention:
    """How a backend takes a prompt. The defaults are those of a model with a tensor per option.

    Versions of a backend differ, so an input is only sent to a model that declares it.

    Attributes:
        told_by: The inputs and config parameters that a model must have to follow it.
        options_input: The input that takes all options as one JSON object, if any.
        json_text_options: The options whose own value is JSON text inside that object.
        option_prefix: What precedes an option's name in the name of its input.
        option_aliases: Other names of the inputs that take an option.
        takes_stop: Whether it can be told where to stop. If not, the client cuts the text.
        ignores_parameters: Whether the backend never reads Triton's request parameters.
        stream_input: The flag that asks for the text in pieces.
        no_echo_input: The flag that keeps the prompt out of the answer.
        echoes_prompt: Whether, lacking that flag, an answer in one piece begins with the prompt.
        flags: Further flags to switch on.
        word_lists: Inputs that may be required, and take `""` for no words.
        cumulative: Whether each response repeats the text so far.
        cumulative_parameter: The config parameter that switches that on.
        image_inputs: The inputs that may take an image, each with the form that it reads.
        fetches_urls: Whether an image may also be a URL.
    """

    told_by: tuple[str, ...] = ()
    options_input: str = ""
    json_text_options: tuple[str, ...] = ()
    option_prefix: str = ""
    option_aliases: Mapping[str, str] = field(
        default_factory=lambda: {
            "seed": "random_seed",
            "stop": "stop_words",
            "top_k": "runtime_top_k",
            "top_p": "runtime_top_p",
        }
    )
    takes_stop: bool = True
    ignores_parameters: bool = False
    stream_input: str = "stream"
    no_echo_input: str = "exclude_input_in_output"
    echoes_prompt: bool = False
    flags: tuple[str, ...] = (
        "return_finish_reason",
        "return_num_input_tokens",
        "return_num_output_tokens",
    )
    word_lists: tuple[str, ...] = ("stop_words", "bad_words")
    cumulative: bool = False
    cumulative_parameter: str = "accumulate_tokens"
    image_inputs: Mapping[str, str] = field(
        default_factory=lambda: {"image": "bytes", "image_url_input": "data-url"}
    )
    fetches_urls: bool = True


@dataclass(frozen=True, kw_only=True)
class SpeechConvention:
    """How a backend takes a voice, and what it does not say in its responses.

    Attributes:
        told_by: The inputs and config parameters that a model must have to follow it.
        sample_rate: The rate of its audio.
        overlap_parameter: The config parameter with the seconds by which its chunks overlap.
        frame_rate: It rounds the overlap up to whole frames, of which a second has this many.
        reference_audio_input: The input that takes a recording of the voice to imitate.
        reference_length_input: The input that takes that recording's number of samples.
        reference_text_input: The input that takes its words.
        reference_rate: The sample rate that the recording must have.
        reference_rate_parameter: The config parameter that may name another rate.
    """

    told_by: tuple[str, ...] = ()
    sample_rate: int | None = None
    overlap_parameter: str = ""
    frame_rate: int = 1
    reference_audio_input: str = "reference_wav"
    reference_length_input: str = "reference_wav_len"
    reference_text_input: str = "reference_text"
    reference_rate: int = 16_000
    reference_rate_parameter: str = "reference_audio_sample_rate"


# In each table the first match wins.
TEXT_CONVENTIONS = {
    "vLLM backend": TextConvention(
        told_by=("sampling_parameters",),
        options_input="sampling_parameters",
        json_text_options=("structured_outputs", "guided_decoding"),
        image_inputs={"image": "base64"},
        fetches_urls=False,
    ),
    "TensorRT-LLM's LLM API model": TextConvention(
        told_by=("sampling_param_max_tokens",),
        option_prefix="sampling_param_",
        takes_stop=False,  # it has the input, and fails on it
        ignores_parameters=True,
        stream_input="streaming",
        no_echo_input="sampling_param_exclude_input_from_output",
        cumulative=True,
    ),
    "TensorRT-LLM's ensemble and BLS": TextConvention(
        told_by=("text_input", "max_tokens", "stop_words"),
        ignores_parameters=True,
        echoes_prompt=True,
    ),
    "the bundled vlm": TextConvention(
        told_by=("allow_image_urls",), image_inputs={"image": "base64"}
    ),
    "LLaVA, and any other model": TextConvention(),
}
SPEECH_CONVENTIONS = {
    "Spark-TTS": SpeechConvention(
        told_by=("target_text", "audio_chunk_overlap_duration"),
        sample_rate=16_000,
        overlap_parameter="audio_chunk_overlap_duration",
        frame_rate=50,
    ),
    "CosyVoice": SpeechConvention(
        told_by=("target_text", "llm_tokenizer_dir", "model_dir"), sample_rate=24_000
    ),
    "F5-TTS": SpeechConvention(
        told_by=("target_text", "vocab_file", "tllm_model_dir"), sample_rate=24_000
    ),
    "any other model": SpeechConvention(),
}

# The usual names of tensors, in any convention, the likeliest first.
PROMPT_INPUTS = ("text_input", "prompt")
TEXT_OUTPUTS = ("text_output", "text")
SPOKEN_TEXT_INPUTS = ("text", "target_text")
AUDIO_OUTPUTS = ("audio", "waveform")
RATE_OUTPUTS = ("sample_rate", "sampling_rate")

_Convention = TypeVar("_Convention", TextConvention, SpeechConvention)


def text_convention(spec: ModelSpec) -> TextConvention:
    return _first_match(TEXT_CONVENTIONS.values(), spec)


def speech_convention(spec: ModelSpec) -> SpeechConvention:
    return _first_match(SPEECH_CONVENTIONS.values(), spec)


def _first_match(conventions: Iterable[_Convention], spec: ModelSpec) -> _Convention:
    names = {*spec.parameters, *(declared.name for declared in spec.inputs)}
    return next(convention for convention in conventions if names >= set(convention.told_by))
