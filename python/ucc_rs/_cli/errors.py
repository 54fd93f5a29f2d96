"""The command's exception."""


class CommandError(Exception):
    """A failure that the command reports by its message alone, with no traceback."""


def first_line(error: BaseException) -> str:
    """PyTorch's messages often go on with a C++ stack."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
