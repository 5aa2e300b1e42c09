"""Asks SGLang's own /generate route for one adapter at two strengths.

python sglang_client.py http://127.0.0.1:30000 NAME PROMPT [API_KEY]
"""

import json
import sys
from urllib.request import Request, urlopen

server, name, prompt, *key = sys.argv[1:]
headers = {"Content-Type": "application/json"}
if key:
    headers["Authorization"] = f"Bearer {key[0]}"

for scale in (0.5, 1.0):
    body = {
        "text": prompt,
        "lora": {"name": name, "scale": scale},
        "sampling_params": {"temperature": 0, "max_new_tokens": 32},
    }
    with urlopen(Request(f"{server}/generate", json.dumps(body).encode(), headers)) as response:
        text = json.load(response)["text"]
        print(f"{response.headers['x-lorafleet-adapter']} at {scale:g}: {text}")
