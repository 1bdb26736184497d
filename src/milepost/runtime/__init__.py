"""Where workers live. On one host they are local processes, none of which outlives its launcher."""

from milepost.runtime.local import LocalProcess, python_command

__all__ = ["LocalProcess", "python_command"]
