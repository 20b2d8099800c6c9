"""A server's way to stop: refuse new requests, let the open ones finish, and at last end those that have not."""

from collections.abc import Iterator
from contextlib import contextmanager

from serve_app.errors import Unavailable


class Drain:
    def __init__(self) -> None:
        self.has_begun = False
        self.is_over = False
        self.open_requests = 0

    @contextmanager
    def admitting(self) -> Iterator[None]:
        if self.has_begun:
            raise Unavailable("The server is stopping, and takes no new requests.")
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    def check(self) -> None:
        """For an open request to call while it works."""
        if self.is_over:
            raise Unavailable("The server stopped before this reply was finished.")
