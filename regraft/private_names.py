"""Access to another package's private names. One that is gone gives a clear error when it is needed, and no sooner."""

import pkgutil
from importlib import metadata
from typing import Any, NoReturn

DECLARED: list[tuple[str, str]] = []  # each owner's path and name, for the test that all exist


def _refuse(owner: str, name: str) -> NoReturn:
    package = owner.replace(":", ".").partition(".")[0]
    raise RuntimeError(
        f"regraft needs {owner.replace(':', '.')}.{name}, which {package} {metadata.version(package)} lacks. "
        f"Upgrade regraft, or install the version of {package} in regraft's constraints.txt."
    ) from None


def find(owner: str, name: str) -> Any:
    """A function, class or constant. In place of a missing one, a class that raises when it is called."""
    DECLARED.append((owner, name))
    try:
        return getattr(pkgutil.resolve_name(owner), name)
    except (ImportError, AttributeError):
        return type(name, (), {"__new__": lambda *args, **kwargs: _refuse(owner, name)})


class Attribute:
    """An attribute of objects. `owner` is the class or module whose code defines it. Call it to read an object's."""

    def __init__(self, owner: str, name: str) -> None:
        self.owner, self.name = owner, name
        DECLARED.append((owner, name))

    def __call__(self, holder: Any) -> Any:
        try:
            return getattr(holder, self.name)
        except AttributeError:
            _refuse(self.owner, self.name)

    def set(self, holder: Any, value: Any) -> None:
        setattr(holder, self.name, value)
