"""A callback that makes a `transformers` Trainer publish its adapter."""

import re
from contextlib import ExitStack, suppress
from itertools import takewhile
from numbers import Real
from typing import Any, Unpack

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from lorafleet.catalog.refs import check_name
from lorafleet.client import Client
from lorafleet.client.publisher import Publisher
from lorafleet.client.registration import RegistrationOptions
from lorafleet.client.snapshot import adapter_state
from lorafleet.errors import InvalidArgumentError, NotFoundError

#: Of what a Trainer logs, these say how good a version is.
_METRIC = re.compile(
    r"loss|reward|eval_(?!.*(runtime|per_second|preparation_time)$)\w{1,50}", re.ASCII
)
#: A version's metadata is limited, and a benchmark can report hundreds.
_MAX_METRICS = 32


class PublishCallback(TrainerCallback):
    """Publishes the adapter at each save, or else every `every_steps` steps, and at the end.

    Only rank 0 talks to the registry. Training waits for the copy of the tensors, and not for the
    upload. A failed upload stops training at the next publish.
    """

    def __init__(
        self,
        name: str,
        registry: Client | None = None,
        *,
        every_steps: int | None = None,
        adapter_name: str | None = None,
        **options: Unpack[RegistrationOptions],
    ) -> None:
        """Without `registry`, it connects as `Client()` does. `options` go with each version."""
        if every_steps is not None and every_steps < 1:
            raise InvalidArgumentError(f"every_steps must be at least 1; got {every_steps}")
        self._name = check_name(name)
        self._registry = registry
        self._every_steps = every_steps
        self._adapter_name = adapter_name
        self._options = options
        self._opened = ExitStack()
        self._publisher: Publisher | None = None
        self._published_step = 0
        #: A step's loss and evaluation are logged after `on_step_end`, so its version waits.
        self._is_due = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        self._published_step = state.global_step
        if state.is_world_process_zero and self._publisher is None:
            with ExitStack() as opened:
                registry = self._registry or opened.enter_context(Client())
                # A wrong address or token must not wait for the first save to show.
                with suppress(NotFoundError):
                    registry.get(self._name)
                self._publisher = opened.enter_context(Publisher(registry))
                self._opened = opened.pop_all()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        if self._every_steps and state.global_step % self._every_steps == 0:
            self._is_due = True
        if not (control.should_log or control.should_evaluate):
            self._publish_if_due(state, more["model"])

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        if not control.should_evaluate:
            self._publish_if_due(state, more["model"])

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        self._publish_if_due(state, more["model"])

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        """A Trainer may leave out a log or an evaluation that it had planned."""
        self._publish_if_due(state, more["model"])

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        self._is_due |= not self._every_steps
        self._publish_if_due(state, more["model"])

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        with self._opened:
            try:
                # With `load_best_model_at_end`, the model no longer has the last step's weights.
                is_last_step = not (args.load_best_model_at_end and state.best_model_checkpoint)
                self._is_due = is_last_step
                self._publish_if_due(state, more["model"])
            finally:
                self._publisher = None

    def _publish_if_due(self, state: TrainerState, model: object) -> None:
        is_due, self._is_due = self._is_due, False
        if not is_due or state.global_step == self._published_step:
            return
        self._published_step = state.global_step
        # Every rank takes part, since the tensors of a sharded model have to be gathered.
        tensors, config = adapter_state(model, self._adapter_name)
        if self._publisher:
            metadata = _step_metadata(state) | dict(self._options.get("metadata") or {})
            options: RegistrationOptions = {**self._options, "metadata": metadata}
            self._publisher.publish(self._name, tensors, config=config, **options)


def _step_metadata(state: TrainerState) -> dict[str, Any]:
    logs = takewhile(lambda log: log.get("step") == state.global_step, reversed(state.log_history))
    logged = {key: value for log in logs for key, value in log.items()}
    metrics = [
        (key, value)
        for key, value in logged.items()
        if _METRIC.fullmatch(key) and isinstance(value, Real)
    ]
    return {"step": state.global_step, **dict(metrics[:_MAX_METRICS])}
