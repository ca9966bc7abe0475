"""What rollflow raises."""


class RollflowError(Exception):
    """`status` is the server's HTTP status and `param` the field at fault, where there are any."""

    def __init__(self, message: str, status: int | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class InvalidRequest(RollflowError, ValueError):
    """The arguments, tensors or file are wrong, and would be again."""


class NotAllowed(RollflowError):
    """The key is missing or wrong, or the route is closed to this caller."""


class NotFound(RollflowError, LookupError):
    """There is no such adapter, model or route."""


class WrongState(RollflowError):
    """The engine is asleep, lacks weights or has the other sync mode, or the work was aborted."""


class TooLarge(RollflowError):
    """It is past a limit, or too large for the memory that is free."""


class Busy(RollflowError):
    """The queue is full."""


class DiskFull(RollflowError):
    """The server's `state_dir`, or shared memory, is full."""


class ServerError(RollflowError):
    """A fault of the server's."""


class Unavailable(RollflowError, ConnectionError):
    """The server cannot be reached, is still loading, or has stopped."""


class Timeout(RollflowError, TimeoutError):
    """A deadline passed."""


class StartFailed(RollflowError):
    """The private server did not start. The message has what it said."""


class Mismatch(RollflowError):
    """The server is not what was expected, does not hold what was sent, or runs another model than
    the trainer. For the last, `cause` names what differs."""

    cause: str | None = None
