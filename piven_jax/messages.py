"""Printing text that may hold the user's own."""

import sys
from collections.abc import Iterable


def say(text: str) -> None:
    """Prints at once."""
    print(text, flush=True)


def tell(notes: Iterable[str], warnings: Iterable[str] = ()) -> None:
    """Prints to standard error."""
    for kind, lines in (("Note", notes), ("Warning", warnings)):
        for line in lines:
            print(f"{kind}: {line}", file=sys.stderr)
