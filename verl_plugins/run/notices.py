"""What a run tells the person who watches it."""

import sys


def warn(message: str) -> None:
    print(f"ballast: warning: {message}", file=sys.stderr, flush=True)
