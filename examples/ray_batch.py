"""Batch jobs on Ray Data whose rows name adapters.

Run a sidecar on each node, with one socket path for all:

    lorafleet agent --device cpu --socket /run/lorafleet/agent.sock
    python examples/ray_batch.py Qwen/Qwen3-0.6B /run/lorafleet/agent.sock sql-helper poet:2
"""

import sys

import ray

from lorafleet import AgentClient, Client
from lorafleet.engines.ray import JobAdapters, with_adapters


def job_adapters(socket):
    """What each ref means is fixed here, on the driver, for the whole job."""
    with Client() as registry:
        return JobAdapters(registry.adapters(), lambda: AgentClient(socket))


def generate(rows, model, adapters, sampling, **config):
    """Ray Data LLM. A row's `model` is a ref, and its `lora` may give a `scale`."""
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    processor = build_processor(
        vLLMEngineProcessorConfig(model_source=model, chat_template_stage=False, **config),
        preprocess=lambda row: {"sampling_params": sampling},
    )
    return with_adapters(processor, adapters)(rows)


class Score:
    """For `map_batches`: the likeliest next token of each prompt, under the row's own adapter."""

    def __init__(self, model, adapters):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from lorafleet.engines.torch import LoraRuntime

        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.runtime = LoraRuntime(AutoModelForCausalLM.from_pretrained(model).eval(), adapters)

    def __call__(self, batch):
        best = [self.score(*row) for row in zip(batch["prompt"], batch["model"], strict=True)]
        return {**batch, "token": [t for t, _ in best], "logprob": [p for _, p in best]}

    def score(self, prompt, ref):
        inputs = self.tokenizer(prompt, return_tensors="pt")
        with self.runtime.use(ref):
            logits = self.runtime.model(inputs.input_ids).logits[0, -1].detach()
        logprob, token = logits.log_softmax(-1).max(-1)
        return int(token), float(logprob)


if __name__ == "__main__":
    model, socket, *refs = sys.argv[1:]
    adapters = job_adapters(socket)
    rows = ray.data.from_items([{"prompt": "To count rows, write", "model": ref} for ref in refs])
    rows.map_batches(Score, fn_constructor_args=(model, adapters)).show()
    texts = generate(rows, model, adapters, {"max_tokens": 16}, engine_kwargs={"enable_lora": True})
    texts.select_columns(["model", "lora_version", "generated_text"]).show()
