"""Serves leased adapters on a torch model, as side branches."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from lorafleet.acquiring import DEFAULT_TIMEOUT, LeaseSource
from lorafleet.engines.fit import Fits
from lorafleet.engines.request import LoraRequest, read_request
from lorafleet.engines.switch import switch_of
from lorafleet.errors import PreconditionError
from lorafleet.lease import LeaseStack


class LoraRuntime:
    """Switches a model between adapters, request by request. Base weights are never rewritten.

    Make it once the model has its final layers and dtype, and before compiling. Run the model in
    `use` only, with `use(None)` for the base model: a call outside gets the selection that another
    thread holds. Give the agent the model's device, or each layer copies its adapter as it runs.
    """

    def __init__(self, model: nn.Module, agent: LeaseSource) -> None:
        if any(_is_compiled(module) for module in model.modules()):
            raise PreconditionError(
                "the model is already compiled, and its compiled code would leave adapters out; "
                "make the LoraRuntime first, then compile"
            )
        self.model = model
        self._agent = agent
        self._fits = Fits(model)
        self._switch = switch_of(model)
        self._switch.wire(self._fits.targets.values())

    @contextmanager
    def use(
        self, selection: LoraRequest, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Iterator[LeaseStack]:
        """Apply a selection for the block, and yield its leases, which say what was applied.

        `selection` is a ref, an object such as `{"name": "sql-helper", "scale": 0.8}`, a list of
        either, or None. Blocks on one model take turns. `timeout` bounds the wait for the weights,
        during which other blocks still run.
        """
        stack = read_request(selection)
        self._switch.refuse_reentry()  # now, for the fetch might wait for the outer block's lease
        with self._agent.acquire_stack(stack, timeout) if stack else LeaseStack(()) as leases:
            fitted = [
                (lease.modules, self._fits.renames(lease), lease.strength) for lease in leases
            ]
            # Strength 0 is left out, not multiplied: 0 * inf is NaN, and -0.0 + 0 is 0.0.
            with self._switch.holding(
                [(modules, renames, strength) for modules, renames, strength in fitted if strength]
            ):
                yield leases


def _is_compiled(module: nn.Module) -> bool:
    return (
        "_orig_mod" in module._modules  # torch.compile(model)
        or module._compiled_call_impl is not None  # model.compile()
        or hasattr(module.forward, "_torchdynamo_orig_callable")  # torch.compile(model.forward)
    )
