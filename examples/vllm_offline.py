"""Answers a question with the base model and with each adapter, from vLLM's offline `LLM`.

python vllm_offline.py MODEL SOCKET QUESTION REF [REF …]
"""

import sys

from vllm import LLM, SamplingParams

from lorafleet import AgentClient
from lorafleet.engines.vllm import Adapters


def compare(llm: LLM, socket: str, question: str, refs: list[str]) -> None:
    messages = [{"role": "user", "content": question}]
    greedy = SamplingParams(temperature=0, max_tokens=32)
    with AgentClient(socket) as agent, Adapters(llm, agent) as adapters:
        for ref in (None, *refs):
            with adapters.use(ref) as lora_request:
                [result] = llm.chat(messages, greedy, lora_request=lora_request, use_tqdm=False)
            print(f"{ref or 'base'}: {result.outputs[0].text}")


if __name__ == "__main__":
    model, socket, question, *refs = sys.argv[1:]
    compare(LLM(model, enable_lora=True, max_lora_rank=64), socket, question, refs)
