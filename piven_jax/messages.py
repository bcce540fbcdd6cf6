"""Printing text that may hold the user's own."""

import sys
from collections.abc import Iterable


def say(text: str) -> None:
    """Prints at once, spelling out any letter of the user's that the terminal lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def tell(notes: Iterable[str], warnings: Iterable[str] = ()) -> None:
    """Prints to standard error."""
    for kind, lines in (("Note", notes), ("Warning", warnings)):
        for line in lines:
            print(f"{kind}: {line}", file=sys.stderr)
