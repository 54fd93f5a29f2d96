"""The command's exception."""


class CommandError(Exception):
    """A failure that the command reports by its message alone, with no traceback."""
