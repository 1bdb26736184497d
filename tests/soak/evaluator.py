"""A command that reports the size of a snapshot's weights, unless it is ordered to fail."""

import os
import signal
import sys
from pathlib import Path

from tests.soak.orders import Orders


def evaluate(folder):
    match Orders().take("evaluator", {"step": int(folder.name.removeprefix("step-"))}):
        case "exits":
            sys.exit("the benchmark is broken")
        case "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hangs":
            signal.pause()
        case "babbles":
            return "no number"
    return (folder / "model.safetensors").stat().st_size


if __name__ == "__main__":
    result = evaluate(Path(sys.argv[1]))
    try:
        os.write(sys.stdout.fileno(), f"{result}\n".encode())
    except OSError as error:
        sys.exit(error.errno)  # When the logs are full, only the status can say so.
