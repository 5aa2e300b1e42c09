"""One OpenAI endpoint in front of several engines. It sends each request where its adapter is warm.

Give each engine's agent an --engine-url. Then, with aiohttp installed:

    python examples/gateway.py --base-model Qwen/Qwen2.5-0.5B --port 8080

It has no authentication, and its refusals name adapters, so put it behind your own.
"""

import argparse
import math
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from lorafleet import LorafleetError, Router, errors

TRIES = 3
STATUSES = [
    (errors.NotFoundError, 404),
    (errors.RevokedError, 410),
    (errors.LicenseError, 403),
    (errors.InvalidArgumentError | errors.PreconditionError, 400),
    (LorafleetError, 503),
]


class Gateway:
    def __init__(self, router: Router, base_model: str) -> None:
        self.router = router
        self.base_model = base_model

    async def connections(self, app: web.Application) -> AsyncIterator[None]:
        unlimited = aiohttp.TCPConnector(limit=0)
        patience = aiohttp.ClientTimeout(total=None, sock_connect=2)
        async with aiohttp.ClientSession(connector=unlimited, timeout=patience) as self.session:
            yield

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            stack = await self.read_stack(request) if request.method == "POST" else []
            for _ in range(TRIES):
                route = self.router.choose_stack(stack)
                if route.engine_url:
                    response = await self.relay(request, route.worker, route.engine_url)
                    if response is not None:
                        return response
                self.router.suspend(route.worker)
            raise errors.UnavailableError("no engine answers; try again shortly")
        except LorafleetError as error:
            status = next(status for kind, status in STATUSES if isinstance(error, kind))
            return refusal(status, str(error), error.reason.lower())

    async def read_stack(self, request: web.Request) -> list[tuple[str, float | None]]:
        try:
            body = await request.json()
            lora = body.get("lora") or {}
            ref, strength = lora.get("name") or body["model"], lora.get("scale")
        except (ValueError, AttributeError, KeyError):
            raise errors.InvalidArgumentError(
                'send a JSON object with a "model", and optionally a "lora" such as {"scale": 0.8}'
            ) from None
        return [] if ref == self.base_model else [(ref, strength)]

    async def relay(self, request: web.Request, worker: str, url: str) -> web.StreamResponse | None:
        """None if the engine cannot be reached. The engine resolves the ref again."""
        passed = ("Authorization", "Content-Type")
        headers = {name: request.headers[name] for name in passed if name in request.headers}
        url, body = url.rstrip("/") + request.path, await request.read()
        try:
            reply = await self.session.request(
                request.method, url, data=body, headers=headers, allow_redirects=False
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            return None
        except aiohttp.ClientError:  # it may have begun the work, so it is not sent again
            return refusal(502, f"the engine on {worker} hung up; try again", "unavailable")
        async with reply:
            response = web.StreamResponse(status=reply.status)
            for name, value in reply.headers.items():
                if name.lower().startswith(("content-type", "x-lorafleet-")):
                    response.headers[name] = value
            response.headers["x-lorafleet-worker"] = worker
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    async def health(self, request: web.Request) -> web.Response:
        """Ready from its first view of the fleet, since it can go on routing by that."""
        return web.Response(status=200 if self.router.staleness < math.inf else 503)


def refusal(status: int, message: str, code: str) -> web.Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": None, "code": code}
    return web.json_response({"error": error}, status=status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--base-model", required=True, help="the name that the engines serve it by")
    parser.add_argument("--registry", help="HOST:PORT, or several with commas")
    parser.add_argument("--pool")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    arguments = parser.parse_args()

    with Router(arguments.registry, pool=arguments.pool) as router:
        gateway, app = Gateway(router, arguments.base_model), web.Application(client_max_size=2**25)
        app.cleanup_ctx.append(gateway.connections)
        app.router.add_post("/v1/completions", gateway.handle)
        app.router.add_post("/v1/chat/completions", gateway.handle)
        app.router.add_get("/v1/models", gateway.handle)
        app.router.add_get("/health", gateway.health)
        # Cancelling closes the engine's connection when a client leaves, which ends its lease.
        web.run_app(app, host=arguments.host, port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
