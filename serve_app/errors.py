"""Failures that a user can act on. Each protocol puts them in its own envelope."""

_MAX_CAUSE_LENGTH = 300


class StartupError(Exception):
    """The server cannot start as configured. The message is one line that names the cause."""


class RequestError(Exception):
    """A request failed. The message is safe to show to its client."""

    status = 500
    code: str | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)  # Ray rebuilds an exception from its args.
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message


class InvalidRequest(RequestError):
    status = 400


class ContextOverflow(InvalidRequest):
    code = "context_length_exceeded"

    @classmethod
    def of(cls, tokens: int, maximum: int) -> "ContextOverflow":
        """In the words that make Claude Code compact its conversation."""
        return cls(f"prompt is too long: {tokens} tokens > {maximum} maximum")


class NotFound(RequestError):
    status = 404
    code = "not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"

    def __init__(self, message: str, param: str | None = "model") -> None:
        super().__init__(message, param)


class GenerationFailed(RequestError):
    code = "generation_failed"


class NanLogits(GenerationFailed):
    def __init__(self, *rebuilt: object) -> None:
        super().__init__("The model's logits were NaN. If dtype is float16, use bfloat16; else check the weights.")


class InvalidOutput(RequestError):
    """The model did not write what the request demands. It is no 5xx, since SDKs would repeat that unasked."""

    status = 422
    code = "invalid_output"


class IncompleteOutput(InvalidOutput):
    code = "incomplete_output"


class PreviousResponseNotFound(InvalidRequest):
    code = "previous_response_not_found"


class Unavailable(RequestError):
    status = 503
    code = "unavailable"


class ReplicaLost(Unavailable):
    """The replica died or its engine stopped. Another replica can finish the job."""


class ReplicaClosed(ReplicaLost):
    """Its engine had stopped before the job came, so the job is not to blame."""


class CheckpointReplaced(Unavailable):
    """No replica has the job's checkpoint any more. The request can start again on the one that replaced it."""

    def __init__(self, *rebuilt: object) -> None:
        super().__init__("A roll-out has replaced the model that this reply needed. Send the request again.")


class KilledReplicas(Unavailable):
    """Replicas died one after another while they ran it, so it may be the cause, and must not be sent again."""


class Overloaded(RequestError):
    status = 429
    code = "rate_limit_exceeded"


class KeyLimitReached(Overloaded):
    @classmethod
    def of(cls, limit: int) -> "KeyLimitReached":
        return cls(f"This key is at its limit of requests at once: max_requests is {limit}. Try again when one ends.")


class Unauthorized(RequestError):
    status = 401
    code = "invalid_api_key"


class WrongMethod(RequestError):
    status = 405


class UpgradeRequired(RequestError):
    status = 426

    def __init__(self) -> None:
        super().__init__("WebSockets are not supported. Use HTTP.")


class BodyTooLarge(RequestError):
    status = 413
    code = "request_too_large"


class ClientDisconnected(RequestError):
    """Nobody is left to read the response. Its status is the one that nginx logs for such a request."""

    status = 499


def describe(error: Exception) -> str:
    """Somebody else's error in one line. Triton quotes the kernel first, and gives the cause last."""
    lines = str(error).strip().splitlines() or [""]
    kind = type(error).__name__
    cause = lines[-1] if kind == "CompilationError" else lines[0]
    return f"{kind}: {cause[:_MAX_CAUSE_LENGTH]}"
