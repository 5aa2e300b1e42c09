"""Asks a vLLM or SGLang server for one adapter at its lowest, default and highest strength.

OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=… python openai_client.py NAME QUESTION
"""

import sys

from openai import OpenAI

name, question = sys.argv[1:]
client = OpenAI()
offer = client.models.retrieve(name).to_dict()["lorafleet"]

for strength in (offer["min_strength"], offer["default_strength"], offer["max_strength"]):
    response = client.chat.completions.with_raw_response.create(
        model=name,
        messages=[{"role": "user", "content": question}],
        max_tokens=32,
        temperature=0,
        extra_body={"lora": {"scale": strength}},
    )
    answer = response.parse().choices[0].message.content
    print(f"{response.headers['x-lorafleet-adapter']} at {strength:g}: {answer}")
