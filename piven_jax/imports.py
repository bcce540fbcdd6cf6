"""Users' own parts, which configs and stored models name as "module:name"."""

import importlib
import sys
from typing import Any

from piven_jax.errors import UserError


def import_object(name: str, kind: str = "method") -> Any:
    """What "module:name" names. `kind` is what an error calls it."""
    module, colon, attribute = name.partition(":")
    if not colon:
        raise UserError(f"The {kind} must be named as module:name, not {name!r}.")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot load the {kind} {name!r}: {error}. "
            "Its module must be in the current folder or on PYTHONPATH."
        ) from error


def name_of(part: Any) -> str | None:
    """The "module:name" that would import `part`, or None if there is none."""
    module, name = getattr(part, "__module__", ""), getattr(part, "__qualname__", "")
    return f"{module}:{name}" if getattr(sys.modules.get(module), name, None) is part else None
