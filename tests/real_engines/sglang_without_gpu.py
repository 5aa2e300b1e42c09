"""Runs `python -m lorafleet.engines.sglang` on SGLang's released code, less its scheduler.

Real: the arguments, the HTTP app, the tokenizer manager's adapter registry, and the code that reads
an adapter's folder. A stand-in takes the GPU's place. It adds the weights that SGLang read to a
transformers model, and answers with the next token's logprobs, as JSON in the text.
"""

import copy
import json
import re
import runpy
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

# Before the mocks, which torch and transformers would take for the real packages.
import torch
import torch._inductor.compile_fx
import torch.utils.flop_counter
from transformers import AutoProcessor, LlamaForCausalLM  # noqa: F401

MOCKED = re.compile(
    r"(flashinfer|IPython|sgl_kernel|soundfile|torchvision|triton)(\..+)?"
    r"|sglang\.srt\.managers\.(scheduler|multimodal_processor)"
    r"|sglang\.srt\.multimodal\.exact_gpu_image_preprocess"
)
STACKS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Mocks(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if MOCKED.fullmatch(name) else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[], __spec__=spec, __version__="3.6.0")

    def exec_module(self, module):
        pass


def stay_on_loopback(event, arguments):
    # SGLang can find its own address by connecting to a public one.
    address = arguments[1] if event == "socket.connect" else None
    if isinstance(address, tuple) and address[0] != "127.0.0.1":
        raise OSError("this test stays on loopback")


class Scheduler:
    def __init__(self, manager, model_path):
        self._manager = manager
        self._base = LlamaForCausalLM.from_pretrained(model_path)
        self._models = {None: self._base}

    async def update(self, message):
        from sglang.srt.managers.io_struct import LoRAUpdateOutput

        try:
            if hasattr(message, "lora_path"):
                self._models[message.lora_id] = self._merged(message.lora_path)
            else:
                self._models.pop(message.lora_id, None)
        except Exception as error:
            return [LoRAUpdateOutput(success=False, error_message=f"{message.lora_path}: {error}")]
        return [LoRAUpdateOutput(success=True, loaded_adapters={})]

    @torch.no_grad()
    def _merged(self, path):
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.lora.lora import LoRAAdapter
        from sglang.srt.lora.lora_config import LoRAConfig, get_normalized_target_modules
        from sglang.srt.lora.utils import get_target_module_name
        from sglang.srt.runtime_context import get_lora

        config = LoRAConfig(path)
        targets = get_normalized_target_modules(get_lora().lora_target_modules)
        if not get_normalized_target_modules(config.target_modules) <= targets:
            raise ValueError("incompatible with the current LoRA memory pool")
        adapter = LoRAAdapter("id", config, self._base.config, LoadConfig(), None)
        adapter.initialize_weights()
        weights = dict(adapter.embedding_layers)
        for layer in adapter.layers:
            weights |= layer.weights

        model = copy.deepcopy(self._base)
        for key, a in weights.items():
            if not (match := re.fullmatch(r"base_model\.model\.(.+)\.lora_(\w*)A(.*)", key)):
                continue
            get_target_module_name(key, targets)  # Where it raises, SGLang skips the tensor.
            b = weights[f"base_model.model.{match[1]}.lora_{match[2]}B{match[3]}"]
            stem, _, leaf = match[1].rpartition(".")
            parent = model.get_submodule(stem)
            parts = [getattr(parent, name).weight for name in STACKS.get(leaf, [leaf])]
            rows = [len(b)] if match[2] else [len(part) for part in parts]
            for part, a_part, b_part in zip(parts, a.split(config.r), b.split(rows), strict=True):
                change = adapter.scaling * b_part @ a_part
                part += change.T if match[2] else change
        return model

    async def generate(self, request, raw_request=None):
        request.normalize_batch_and_arguments()
        await self._manager._validate_and_resolve_lora(request)
        try:
            tokens = request.input_ids or self._manager.tokenizer.encode(request.text)
            with torch.no_grad():
                logits = self._models[request.lora_id](torch.tensor([tokens])).logits[0, -1]
        finally:
            if request.lora_id:
                await self._manager.lora_registry.release(request.lora_id)
        about = {"prompt_tokens": len(tokens), "completion_tokens": 1, "cached_tokens": 0}
        about |= {"id": request.rid, "finish_reason": {"type": "length"}, "weight_version": "1"}
        text = json.dumps(logits.log_softmax(-1).tolist())
        yield {"text": text, "output_ids": [0], "meta_info": about}


def launch_without_workers(server_args, **_):
    from sglang.srt.entrypoints.engine import init_tokenizer_manager
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import PortArgs

    server_args.check_server_args()
    publish(server_args, role="tokenizer")
    ports = PortArgs.init_new(server_args)
    manager, templates = init_tokenizer_manager(server_args, ports)
    manager.max_req_len = manager.max_req_input_len = 256
    scheduler = Scheduler(manager, server_args.model_path)
    manager.update_lora_adapter_communicator = scheduler.update
    manager.generate_request = scheduler.generate
    return manager, templates, ports, SimpleNamespace(scheduler_infos=[{}]), None, None


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    sys.meta_path.insert(0, Mocks())
    from sglang.srt.entrypoints import http_server

    http_server.Engine._launch_subprocesses = launch_without_workers
    http_server._freeze_gc_after_server_warmup = lambda _: None
    runpy.run_module("lorafleet.engines.sglang", run_name="__main__")
