import json
import os
import sys


def finish(losses):
    """Ends a rank, which saves its losses unless they are None."""
    if losses is not None:
        with open("losses.json", "w") as file:
            json.dump(losses, file)
    sys.stdout.flush()
    os._exit(0)  # Gloo's threads may abort the interpreter as it ends
