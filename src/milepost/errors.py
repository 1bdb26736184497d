"""The failures that are reported as a message rather than as a traceback of ours."""


class InputError(Exception):
    """Bad config, data or model. The message names the file, row or key, and the remedy."""


class RunError(Exception):
    """A run that started and cannot go on. The message says why."""
