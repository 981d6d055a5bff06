import json
import subprocess
import sys

import pytest
import torch
from cli.serving import client_of
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from scoring.harness_tasks import lambada, local_task, piqa, wikitext
from scoring.tiny_scorers import POSITIONS
from text.tiny_checkpoints import sentence

from fastnn_client import FastNNClient, InputError, LocalTriton, export_model
from fastnn_client.lm_eval import TritonLM

# Indexing the harness's thousands of tasks takes many seconds.
QUICK = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}


def requests(*arguments):
    return [Instance("loglikelihood", {}, args, 0) for args in arguments]


@pytest.fixture(scope="module")
def local(causal):
    return HFLM(str(causal), device="cpu")


@pytest.mark.parametrize("name", ["causal", "logits"])
def test_scoring_agrees_with_the_transformers_backend(connect, causal, local, name):
    served = TritonLM(connect(name), checkpoint=str(causal), progress=False)
    pairs = [(sentence(n, n), f" {sentence(2, n)}") for n in (1, 5, 40)]
    pairs += [("", "the river"), ("ends in a space ", "paris"), ("<s>a chat", " of")]
    pairs += [("the", local.tok_decode([token])) for token in range(2, 300)]
    ours, theirs = served.loglikelihood(requests(*pairs)), local.loglikelihood(requests(*pairs))
    assert [p for p, _ in ours] == pytest.approx([p for p, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    texts = requests(*[(sentence(n, n),) for n in (1, 20, 90)])
    assert served.loglikelihood_rolling(texts) == pytest.approx(
        local.loglikelihood_rolling(texts), rel=1e-5
    )


def test_a_greedy_continuation_is_known(connect, local):
    context = [0, 40, 41, 42, 43]
    while len(context) < 8:
        context.append(int(local.model(torch.tensor([context])).logits[0, -1].argmax()))
    served = TritonLM(connect("causal"), progress=False)
    asked = [(("", ""), context[:5], context[5:]), (("", ""), context[:5], [*context[5:], 1])]
    assert [greedy for _, greedy in served._loglikelihood_tokens(asked)] == [True, False]


def test_a_task_runs_by_the_registered_name(server, local):
    def run(model, **options):
        task = local_task("lambada/lambada_openai.yaml", [{"text": sentence(9, 1)}])
        results = simple_evaluate(model, tasks=[task], **QUICK, **options)["results"]
        return results["lambada_openai"]["perplexity,none"]

    assert get_model("triton") is TritonLM
    arguments = f"url={server.http_url},model=causal,generation_model=vllm,progress=false"
    assert run("triton", model_args=arguments, batch_size=4) == pytest.approx(run(local), rel=1e-4)


def test_generation_keeps_its_order_options_and_stops(connect):
    greedy, sampled = {"until": ["\n"]}, {"until": "!", "do_sample": True, "max_gen_toks": 5}
    asked = requests(("a", greedy), ("b", sampled), ("c", greedy))
    assert TritonLM(connect("vllm"), progress=False).generate_until(asked) == [
        '["a", 256] at 0.0',
        '["b", 5] at 1.0',
        '["c", 256] at 0.0',
    ]


def test_a_long_context_is_cut_on_the_left(connect):
    served = TritonLM(connect("causal"), generation_client=connect("vllm"), progress=False)
    context = sentence(60, 0)
    (answer,) = served.generate_until(requests((context, {"until": [" at "], "max_gen_toks": 10})))
    sent, _ = json.loads(answer)
    assert context.endswith(sent)
    assert POSITIONS - 12 <= len(served.tok_encode(sent)) <= POSITIONS - 10


def test_a_chat_gets_one_start_token_and_loses_its_reasoning(connect):
    options = {"generation_client": connect("vllm"), "progress": False}
    served = TritonLM(connect("causal"), **options, enable_thinking=False)
    tokenizer = served.tokenizer
    tokenizer.chat_template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
        "{{ bos_token }}{{ messages[0].content }} {{ enable_thinking }}"
    )
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "the river"}]
    prompt = served.apply_chat_template(chat)
    assert prompt == f"{tokenizer.bos_token}the river False"
    (answer,) = served.generate_until(requests((prompt, {"until": [" at "], "max_gen_toks": 9})))
    assert tokenizer.encode(json.loads(answer)[0]).count(tokenizer.bos_token_id) == 1
    thinking = TritonLM(connect("causal"), **options, think_end_token="]")
    asked = requests(("a, b", {"until": [",", "."], "max_gen_toks": 9}))
    assert thinking.generate_until(asked) == ["at 0"]


@pytest.mark.parametrize("add_bos_token", [None, True, False])
def test_the_options_of_the_transformers_backend_are_taken(server, causal, add_bos_token):
    shared = {"add_bos_token": add_bos_token, "batch_size": 2, "tokenizer": str(causal)}
    served = TritonLM.create_from_arg_obj({"url": server.grpc_url, "model": "causal", **shared})
    text = sentence(5, 0)
    assert served.tok_encode(text) == HFLM(str(causal), device="cpu", **shared).tok_encode(text)
    with pytest.raises(InputError, match="peft is none of"):
        TritonLM.create_from_arg_obj({"url": server.grpc_url, "model": "causal", "peft": "x"})


def test_what_a_model_cannot_do_is_said(connect):
    with pytest.raises(InputError, match="generation_client"):
        TritonLM(connect("causal")).generate_until(requests(("a", {})))
    with pytest.raises(InputError, match="num_beams"):
        TritonLM(connect("vllm"), progress=False).generate_until(requests(("a", {"num_beams": 4})))
    with pytest.raises(InputError, match="vLLM backend"):
        TritonLM(connect("vllm")).loglikelihood(requests(("a", " b")))
    with pytest.raises(InputError, match="checkpoint="):
        TritonLM(connect("logits")).loglikelihood(requests(("a", " b")))


@pytest.mark.full
def test_registering_leaves_the_harness_its_own_models():
    code = "import fastnn_client.lm_eval, lm_eval.api.registry as r; r.get_model('dummy')"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.full
def test_the_bundled_llm_generates_what_the_transformers_backend_does(causal, local):
    def asked():
        options = [{"until": [stop], "max_gen_toks": 8} for stop in ("e", "never")]
        return requests(*[(sentence(2, n), options[n % 2]) for n in range(4)])

    with client_of(causal) as client:
        served = TritonLM(client, progress=False).generate_until(asked())
    assert any(served)
    assert served == local.generate_until(asked())


@pytest.mark.full
def test_distilgpt2_gives_the_results_of_the_transformers_backend(shared_data, tmp_path):
    def run(model):
        tasks = [lambada(shared_data, 10), piqa(shared_data, 10), wikitext(shared_data, 1)]
        results = simple_evaluate(model, tasks=tasks, **QUICK)["results"]
        scores = ((task, *score) for task, own in results.items() for score in own.items())
        return {(task, name): value for task, name, value in scores if isinstance(value, float)}

    export_model("distilbert/distilgpt2", tmp_path, task="language-modeling")
    with LocalTriton(tmp_path) as server, FastNNClient(server.grpc_url, "distilgpt2") as client:
        served = run(TritonLM(client, progress=False))
    assert len(served) == 7
    assert served == pytest.approx(run(HFLM("distilbert/distilgpt2", device="cpu")), rel=1e-4)
