"""Makes a command of `eval.function`: `child.py SETTING [FOLDER]`. With no folder, it only checks it.

It is run by its path, because importing this package would load PyTorch ahead of the user's code.
"""

import asyncio
import inspect
import json
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from milepost.errors import InputError
from milepost.runtime.tracebacks import user_traceback
from milepost.runtime.user_code import load_callable


def main(setting: str, folder: str | None = None) -> None:
    del sys.argv[1:]  # The user's code may parse them.
    # All that the function prints goes to standard error, so that nothing can pass for its result.
    with os.fdopen(os.dup(1), "w") as result_stream:
        os.dup2(2, 1)
        try:
            function = _load(setting)
            if folder is not None:
                print(json.dumps(_call(function, Path(folder)), default=_plain), file=result_stream)
        except InputError as error:
            sys.exit(str(error))
        except BaseException as error:  # sys.exit too.
            sys.exit(user_traceback(error))


def _load(setting: str) -> Callable[[Path], object]:
    function: Callable[[Path], object] = load_callable(setting)
    name = setting.rpartition(":")[2]
    try:
        # A decorator may supply some arguments of the function that it wraps.
        inspect.signature(function, follow_wrapped=False).bind("folder")
    except TypeError:
        raise InputError(
            f"`{name}` cannot be called with one argument. Write `def {name}(folder)`."
        ) from None
    except ValueError:  # Compiled functions may not declare a signature.
        pass
    return function


def _call(function: Callable[[Path], object], folder: Path) -> object:
    result = function(folder)
    return asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result


async def _awaited(result: Awaitable[object]) -> object:
    return await result


def _plain(value: Any) -> object:
    """A scalar of numpy or PyTorch as its number, and the rest as text for the reason to quote."""
    return value.item() if getattr(value, "ndim", None) == 0 else repr(value)


if __name__ == "__main__":
    main(*sys.argv[1:])
