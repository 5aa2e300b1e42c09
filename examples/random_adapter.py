"""Saves an untrained adapter, for trying lorafleet without one of your own.

python examples/random_adapter.py distilbert/distilgpt2 my-adapter
"""

import sys
import warnings

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

base, folder = sys.argv[1:]
warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it rightly for GPT-2 by itself
# By default PEFT starts B at zero, and such an adapter changes nothing.
config = LoraConfig(r=8, init_lora_weights=False)
get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
