"""The exception for a user's mistake, and the checks that raise it."""


class UserError(ValueError):
    """A mistake in options, data or stored files. Its text names the cause and the remedy."""


class TemporaryError(UserError):
    """Nothing needs changing: the same command may succeed later."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless the condition holds."""
    if not condition:
        raise UserError(message)


def require_between(name: str, value: float, low: float, high: float) -> None:
    """Raise `UserError` if an option is NaN or lies outside the closed interval."""
    require(low <= value <= high, f"{name} must be between {low} and {high}, not {value}.")


def require_at_least(name: str, value: float | None, low: float) -> None:
    """Raise `UserError` if an option is NaN or below `low`. None is accepted."""
    require(value is None or value >= low, f"{name} must be at least {low}, not {value}.")
