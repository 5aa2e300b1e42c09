"""Saves an untrained adapter, for trying lorafleet without one of your own.

python examples/random_adapter.py distilbert/distilgpt2 my-adapter
"""

import sys

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

base, folder = sys.argv[1:]
# By default PEFT starts B at zero, and such an adapter changes nothing.
config = LoraConfig(r=8, init_lora_weights=False)
get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
