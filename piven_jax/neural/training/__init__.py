"""One member's step, and the loops that run it."""
