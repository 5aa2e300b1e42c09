"""An image server that gives each request the adapter that it names.

    python examples/server.py MODEL --socket /tmp/lorafleet/gpu-0.sock
    curl 127.0.0.1:8000/v1/model_info
    curl 127.0.0.1:8000/v1/images/generations -d '{"prompt": "a fox", "lora": {"name": "ink"}}'

It has no authentication, so it listens on loopback only.
"""

import argparse
import base64
import io
import json
import logging
import sys
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from diffusers import DiffusionPipeline

from lorafleet import AgentClient, LorafleetError
from lorafleet.engines.torch import LoraRuntime
from lorafleet.errors import InvalidArgumentError

MAX_BODY_BYTES = 64 * 1024
MAX_STEPS = 100
# By a LorafleetError's code. Any other is the server's trouble, and worth a retry.
STATUSES = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "FAILED_PRECONDITION": HTTPStatus.CONFLICT,
}


def generate(runtime: LoraRuntime[Any], body: dict[str, Any]) -> dict[str, Any]:
    prompt, seed, steps = body.get("prompt"), body.get("seed", 0), body.get("steps", 20)
    if not isinstance(prompt, str):
        raise InvalidArgumentError("give a 'prompt' that is a string")
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise InvalidArgumentError("a 'seed' is a whole number from 0 up, of at most 63 bits")
    if type(steps) is not int or not 1 <= steps <= MAX_STEPS:
        raise InvalidArgumentError(f"'steps' is a whole number from 1 to {MAX_STEPS}")

    # The client's JSON goes in as it came: the runtime checks it.
    with runtime.use(body.get("lora")) as leases:
        noise = torch.Generator().manual_seed(seed)
        (image,) = runtime.model(prompt, num_inference_steps=steps, generator=noise).images

    png = io.BytesIO()
    image.save(png, "PNG")
    return {
        "data": [{"b64_json": base64.b64encode(png.getvalue()).decode()}],
        "lora": [
            {"name": one.name, "version": one.version, "scale": one.strength} for one in leases
        ],
    }


class Handler(BaseHTTPRequestHandler):
    runtime: LoraRuntime[Any]
    timeout = 60

    def answer(self) -> None:
        try:
            match self.command, self.path:
                case "GET", "/v1/model_info":
                    self.reply(HTTPStatus.OK, {"lora": self.runtime.info()})
                case "POST", "/v1/images/generations":
                    self.reply(HTTPStatus.OK, generate(self.runtime, self.body()))
                case _:
                    self.refuse(HTTPStatus.NOT_FOUND, "there is no such route")
        except LorafleetError as error:
            if error.__cause__:
                logging.exception("a request failed")
            self.refuse(STATUSES.get(error.code, HTTPStatus.SERVICE_UNAVAILABLE), str(error))
        except Exception:
            logging.exception("a request failed")
            self.refuse(HTTPStatus.INTERNAL_SERVER_ERROR, "the generation failed; see the log")

    do_GET = do_POST = answer

    def body(self) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            size = int(self.headers.get("Content-Length", 0))
            body = json.loads(self.rfile.read(size)) if 0 < size <= MAX_BODY_BYTES else None
            if isinstance(body, dict):
                return body
        raise InvalidArgumentError(f"send a JSON object of at most {MAX_BODY_BYTES:,} bytes")

    def refuse(self, status: HTTPStatus, message: str) -> None:
        self.reply(status, {"error": {"message": message}})

    def reply(self, status: HTTPStatus, body: dict[str, Any]) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a diffusers text-to-image pipeline: a folder or a Hub id")
    parser.add_argument("--socket", required=True, help="the agent's socket")
    parser.add_argument("--device", default="cpu", help="the agent's device, such as cuda:0")
    parser.add_argument("--allow", nargs="+", metavar="NAME", help="serve only these adapters")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()

    pipeline = DiffusionPipeline.from_pretrained(arguments.model).to(arguments.device)
    pipeline.set_progress_bar_config(disable=True)
    with AgentClient(arguments.socket, device_tensors=True) as agent:
        Handler.runtime = LoraRuntime(pipeline, agent, allow=arguments.allow)
        with ThreadingHTTPServer(("127.0.0.1", arguments.port), Handler) as server:
            print(f"Serving on http://127.0.0.1:{server.server_port}", flush=True)
            server.serve_forever()


if __name__ == "__main__":
    try:
        main()
    except LorafleetError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
