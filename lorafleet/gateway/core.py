"""Decides who is asking, which version serves, and on which worker. It has no HTTP in it."""

import time
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b

from lorafleet.catalog.refs import Selection, has_prefix, parse_ref
from lorafleet.catalog.splits import SplitDraw
from lorafleet.errors import LorafleetError, NotFoundError
from lorafleet.gateway import bodies
from lorafleet.gateway.bodies import ROUTES, Work
from lorafleet.gateway.keys import Keys
from lorafleet.gateway.limits import Allowance
from lorafleet.gateway.model_list import ModelList
from lorafleet.gateway.ticket import Account, Placement, Ticket
from lorafleet.gateway.usage import UsageMeter
from lorafleet.openai_api.models import MODELS, unknown_model
from lorafleet.openai_api.request import read_body_selection
from lorafleet.routing.affinity import affinity_key
from lorafleet.routing.chooser import Among, Chooser
from lorafleet.text import quoted
from lorafleet.tokens import Token

#: A request's headers, by their names in lower case.
Headers = Mapping[str, str]


class Core:
    """The decisions that the proxy and the picker share. Use it on one event loop.

    No method waits, and each refusal is a `LorafleetError`.
    """

    def __init__(
        self,
        base_model: str,
        keys: Keys,
        chooser: Chooser,
        meter: UsageMeter,
        *,
        engine_key: str = "",
    ) -> None:
        self._base_model = base_model
        self._keys = keys
        self._chooser = chooser
        self._meter = meter
        self._models = ModelList(base_model, chooser)
        self._draws = SplitDraw()
        self._allowances: dict[Token, Allowance] = {}
        self._engine_headers = {"content-type": "application/json"}
        if engine_key:
            self._engine_headers["authorization"] = f"Bearer {engine_key}"
        # Every gateway derives the same salts, and nobody who lacks the engines' key can.
        self._salt_secret = blake2b(engine_key.encode()).digest()

    def reserve(self, method: str, path: str, headers: Headers) -> Callable[[], None]:
        """Refuse what can be refused before a body is read, or else count the request as running.

        So a key's limit also bounds the memory that its uploads take. Call the result once, when
        the body has come or the client has left.
        """
        key = self._keys.holder(headers.get("authorization"))
        if method != "POST" or path not in ROUTES:
            raise _unknown_route(method, path)
        allowance = self._allowance(key)
        try:
            allowance.check(time.monotonic())
        except LorafleetError:
            self._record_refusal(key)
            raise
        allowance.start(estimate=0)
        return lambda: allowance.end(taken=0, used=0, now=time.monotonic())

    def admit(
        self, path: str, headers: Headers, body: bytes, *, among: Among | None = None
    ) -> Ticket:
        """Decide on a POST. With `among`, only the engines whose URLs it accepts may serve."""
        # The key may have been revoked while the body was arriving.
        key = self._keys.holder(headers.get("authorization"))
        if path not in ROUTES:
            raise _unknown_route("POST", path)
        try:
            return self._admit(key, path, headers.get("x-session-id", ""), body, among)
        except LorafleetError:
            self._record_refusal(key)
            raise

    def models(self, path: str, headers: Headers) -> bytes:
        """Answer a GET, which may ask for the list of models or for one of them."""
        key = self._keys.holder(headers.get("authorization"))
        if path != MODELS and not path.startswith(f"{MODELS}/"):
            raise _unknown_route("GET", path)
        return self._models.answer(path, key.prefix)

    def _admit(
        self, key: Token, path: str, session: str, raw: bytes, among: Among | None
    ) -> Ticket:
        now, work, allowance = time.monotonic(), ROUTES[path], self._allowance(key)
        allowance.check(now)
        body = bodies.read_fields(raw)
        model = body.get("model")
        asked = read_body_selection(model, body.get("lora"), (self._base_model,), ())
        stack = self._resolve(asked, key, session)
        bodies.point_at(body, stack, self._base_model)
        is_stream = bool(body.get("stream")) and work in (Work.COMPLETION, Work.RESPONSE)
        added = bodies.AddedUsage()
        if is_stream and work is Work.COMPLETION:
            added = bodies.ask_for_usage(body)
        salt = bodies.take_salt(body, key, self._salt_secret)
        encoded = bodies.encode(body, work, salt)
        affinity = affinity_key(body, session, salt)
        placement = Placement(self._chooser, stack, key.prefix, affinity, among)
        prompt = 0 if work is Work.TOKENIZING else bodies.estimate_prompt_tokens(raw)
        estimate = prompt + bodies.estimate_completion_tokens(body, work)

        # Nothing after this line may fail, since only the ticket gives back what is taken.
        assignment = placement.assign()
        first = parse_ref(stack[0].ref) if stack else None
        name, version = (first.name, first.number or 0) if first else (self._base_model, 0)
        taken = allowance.start(estimate)
        return Ticket(
            path=path,
            body=encoded,
            engine_headers=self._engine_headers.copy(),
            refs=[selection.ref for selection in stack],
            sent_model=body["model"],
            asked_model=model or " + ".join(each.ref for each in asked) or self._base_model,
            is_stream=is_stream,
            hides_usage=added.final,
            hides_running_usage=added.running,
            _account=Account(key, allowance, self._meter, name, version, now, prompt, taken),
            _assignment=assignment,
            _placement=placement,
        )

    def _resolve(self, asked: Sequence[Selection], key: Token, session: str) -> list[Selection]:
        """Each selection by number. Another tenant's name is treated as one that is unknown."""
        stack = []
        for selection in asked:
            ref = parse_ref(selection.ref)
            entry = self._chooser.entry(ref.name) if has_prefix(ref.name, key.prefix) else None
            if entry is None:
                raise unknown_model(ref.name)
            version = self._draws.version(entry, ref, session, self._chooser.may_serve)
            stack.append(Selection(version.ref, selection.strength))
        return stack

    def _allowance(self, key: Token) -> Allowance:
        if (allowance := self._allowances.get(key)) is None:
            allowance = self._allowances[key] = Allowance(key)
        return allowance

    def _record_refusal(self, key: Token) -> None:
        self._meter.record(key.name, key.prefix, "", 0, seconds=0.0, failed=True)


def _unknown_route(method: str, path: str) -> NotFoundError:
    return NotFoundError(
        f"the gateway does not serve {quoted(f'{method} {path}')}; "
        f"it serves GET {MODELS}, and POST {', '.join(ROUTES)}"
    )
