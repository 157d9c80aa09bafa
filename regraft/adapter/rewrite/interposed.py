"""A method that regraft has put in front of a live model's own. Twins and snapshots see the model without it."""

from typing import Any

from torch import nn


class Interposed:
    """It leads back to an engine, which must not reach itself through its model."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.stock: Any = getattr(model, name)
        self.was_on_instance = name in vars(model)


def stock_of(value: Any) -> Any:
    """The method behind an interposed one, and any other value as it is."""
    while issubclass(type(value), Interposed):
        value = value.stock
    return value


def stock_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A module's fields, without a `forward` that is there only because it was interposed."""
    forward = fields.get("forward")
    if isinstance(forward, Interposed) and not forward.was_on_instance:
        return {name: value for name, value in fields.items() if name != "forward"}
    return fields
