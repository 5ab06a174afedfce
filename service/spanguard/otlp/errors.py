"""Why a request is turned down, and the status that says so on each transport."""

from typing import ClassVar

# gRPC turns a status whose message is too long for its metadata into another status.
_MAX_MESSAGE = 400


class Refusal(Exception):
    http_status: ClassVar[int] = 400
    # The name of a gRPC status code. HTTP error bodies carry its number too.
    code: ClassVar[str] = "INVALID_ARGUMENT"
    # The `reason` label of the refused requests counter.
    reason = "malformed"
    # Whether the request may have held something that the checks would miss.
    may_hold_evidence = True

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        if reason is not None:
            self.reason = reason


class Malformed(Refusal):
    """`offset` is where in the input the error is, if that is known."""

    offset: int | None = None


class TooLarge(Refusal):
    http_status = 413
    code = "RESOURCE_EXHAUSTED"
    reason = "too_large"


class UnsupportedType(Refusal):
    http_status = 415
    reason = "unsupported"


class NoSuchPath(Refusal):
    http_status = 404
    code = "NOT_FOUND"
    reason = "unsupported"


class WrongMethod(Refusal):
    http_status = 405
    code = "UNIMPLEMENTED"
    reason = "unsupported"


class Unauthenticated(Refusal):
    http_status = 401
    code = "UNAUTHENTICATED"
    reason = "unauthenticated"


class Unavailable(Refusal):
    """The one refusal that senders retry."""

    http_status = 503
    code = "UNAVAILABLE"
    reason = "internal"


REFUSAL_REASONS = (
    *("malformed", "too_large", "unsupported", "unauthenticated", "slow_client"),
    *("tenants", "overload", "memory", "disk", "shutdown", "internal"),
)
