"""The signatures of published deployments, each in front of a toy that acts as its backend does."""

from contextlib import contextmanager
from pathlib import Path

from client.zoo import DECOUPLED, write_model
from server_watch import watched

from fastnn_client import LocalTriton


def optional(datatype, *names):
    return [f"{name}? {datatype} 1" for name in names]


def parameters(**values):
    entry = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}'
    return " ".join(entry.format(*pair) for pair in values.items())


COUNT_FLAGS = ["return_num_input_tokens", "return_num_output_tokens"]
VLLM_FLAGS = ["stream", "exclude_input_in_output", "return_finish_reason", *COUNT_FLAGS]
VLLM = (
    [
        "text_input BYTES 1",
        "image? BYTES -1",
        "sampling_parameters? BYTES 1",
        *optional("BOOL", *VLLM_FLAGS, "return_logprobs"),
    ],
    [
        "text_output BYTES -1",
        "finish_reason BYTES -1",
        "logprobs BYTES -1",
        "num_input_tokens UINT32 1",
        "num_output_tokens UINT32 -1",
    ],
    0,
)
TENSORRT_INPUTS = [
    "text_input BYTES 1",
    "decoder_text_input? BYTES 1",
    "max_tokens INT32 1",
    "stop_words? BYTES -1",
    "bad_words? BYTES -1",
    "lora_weights? FP16 -1 -1",
    *optional("BOOL", "stream", "exclude_input_in_output", "return_context_logits", *COUNT_FLAGS),
    *optional("FP32", "temperature", "top_p", "frequency_penalty", "repetition_penalty"),
    *optional("UINT64", "seed", "lora_task_id"),
    "top_k? INT32 1",
]
TENSORRT_OUTPUTS = [
    "text_output BYTES -1",
    "output_log_probs FP32 -1 -1",
    "context_logits FP16 -1 -1",
    "generation_logits FP32 -1 -1 -1",
    "num_input_tokens INT32 1",
    "num_output_tokens INT32 1",
]
OLD_TENSORRT = (
    [
        "text_input BYTES -1",
        "max_tokens UINT32 -1",
        "bad_words BYTES -1",
        "stop_words BYTES -1",
        "stream? BOOL 1",
        "top_k? UINT32 1",
        "random_seed? UINT64 1",
    ],
    ["text_output BYTES -1", "output_log_probs FP32 -1 -1"],
    8,
)
LLM_API = (
    [
        "text_input BYTES -1",
        "sampling_param_stop? BYTES -1",
        "sampling_param_seed? UINT64 1",
        "lora_name? BYTES 1",
        *optional("INT32", "sampling_param_max_tokens", "sampling_param_top_k"),
        *optional("FP32", "sampling_param_temperature", "sampling_param_presence_penalty"),
        *optional("BOOL", "streaming", "stop", "return_finish_reason"),
        "sampling_param_exclude_input_from_output? BOOL 1",
    ],
    ["text_output BYTES -1", "finish_reason BYTES -1", "cumulative_logprob FP32 -1"],
    0,
)
LLAVA = (
    [
        "prompt BYTES 1",
        "image BYTES 1",
        *optional("INT32", "max_tokens", "top_k"),
        *optional("FP32", "temperature", "frequency_penalty"),
        "seed? UINT64 1",
    ],
    [
        "text BYTES 1",
        "finish_reason BYTES 1",
        *(f"{part}_tokens INT32 1" for part in ("prompt", "completion", "total")),
    ],
    0,
)
RECOGNISER = (["WAV FP16 -1", "WAV_LENS INT32 1"], ["TRANSCRIPTS BYTES 1"], 1)
ONE_SLOT = "sequence_batching { direct {} max_sequence_idle_microseconds: 600000000 }"
STRING_IDS = """sequence_batching { direct {} control_input {
    name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } } }"""


def voice(*may_lack):
    inputs = ["reference_wav FP32 -1", "reference_wav_len INT32 1", "reference_text BYTES 1"]
    inputs = [t.replace(" ", "? ", 1) if t.split()[0] in may_lack else t for t in inputs]
    return [*inputs, "target_text BYTES 1"], ["waveform FP32 -1"], 4


# By name: the model's code, its inputs, outputs and max_batch_size, and the rest of its config.
MODELS = {
    "vllm": ("parrot", *VLLM, DECOUPLED),
    "tensorrt_llm": ("parrot", TENSORRT_INPUTS, TENSORRT_OUTPUTS, 8, DECOUPLED),
    "old_tensorrt_llm": ("parrot", *OLD_TENSORRT, ""),
    "early_ensemble": ("parrot", OLD_TENSORRT[0], ["text_output BYTES -1 -1"], 8, DECOUPLED),
    "bls": (
        "parrot",
        [*TENSORRT_INPUTS, "image_input? FP16 -1 3 -1 -1", "image_url_input? BYTES 1"],
        TENSORRT_OUTPUTS,
        8,
        DECOUPLED + parameters(accumulate_tokens="True"),
    ),
    "llm_api": ("parrot", *LLM_API, ""),
    "streaming_llm_api": ("parrot", *LLM_API, DECOUPLED),
    "llava": ("parrot", *LLAVA, DECOUPLED),
    "iterative": (
        "parrot",
        ["text_input BYTES 1", "max_tokens? INT32 1"],
        ["text_output BYTES -1"],
        8,
        DECOUPLED + "sequence_batching { iterative_sequence: true oldest {} }",
    ),
    "own": ("parrot", ["system? BYTES 1", "ask BYTES 1"], ["reply BYTES 1", "log BYTES 1"], 0, ""),
    "spark": (
        "voice",
        *voice(),
        DECOUPLED + parameters(llm_tokenizer_dir="a", audio_chunk_overlap_duration=0.01),
    ),
    "cosyvoice": (
        "voice",
        *voice("reference_wav", "reference_wav_len", "reference_text"),
        DECOUPLED + parameters(llm_tokenizer_dir="a", model_dir="b"),
    ),
    "f5": (
        "voice",
        *voice("reference_wav", "reference_wav_len"),
        parameters(vocab_file="a", tllm_model_dir="b"),
    ),
    "row_by_row": (
        "row_by_row",
        ["x INT32 2"],
        ["row INT32 -1", "batch_index INT32 1"],
        4,
        DECOUPLED,
    ),
    "unplaced_rows": ("row_by_row", ["x INT32 2"], ["row INT32 -1"], 4, DECOUPLED),
    "listener": ("listener", *RECOGNISER, ONE_SLOT),
    "named_listener": ("listener", *RECOGNISER, STRING_IDS),
    "decoupled_listener": ("listener", *RECOGNISER, ONE_SLOT + DECOUPLED),
}
ENSEMBLES = {
    "ensemble": "tensorrt_llm",
    "old_ensemble": "old_tensorrt_llm",
    "streaming_asr": "listener",
}


def write_ensemble(repository, name, step):
    """An ensemble of one step, with its tensors. The step's scheduling does not show in it."""
    _, inputs, outputs, max_batch_size, _ = MODELS[step]
    maps = " ".join(
        f'{kind}_map {{ key: "{label}" value: "{label}" }}'
        for kind, tensors in (("input", inputs), ("output", outputs))
        for label in (tensor.split()[0].rstrip("?") for tensor in tensors)
    )
    plan = f'ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1 {maps} }} }}'
    write_model(repository, name, "parrot", inputs, outputs, max_batch_size, plan)
    config = Path(repository, name, "config.pbtxt")
    config.write_text(config.read_text().replace('backend: "python"', 'platform: "ensemble"'))
    Path(repository, name, "1", "model.py").unlink()


@contextmanager
def serve_signatures(repository, names=(*MODELS, *ENSEMBLES)):
    for name in names:
        if name in ENSEMBLES:
            write_ensemble(repository, name, ENSEMBLES[name])
        else:
            write_model(repository, name, *MODELS[name])
    with watched(LocalTriton(repository, server_args=["--disable-auto-complete-config"])) as server:
        yield server
