"""The exception type for user-facing errors, and a check that raises it."""


class SplatkinError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


def check_at_least_one(name: str, value: int) -> None:
    if value < 1:
        raise SplatkinError(f"{name} must be at least 1, got {value}.")
