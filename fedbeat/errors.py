"""The error that stands for a user's mistake."""


class UserError(ValueError):
    """A mistake in options, data or stored files. Its text names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless the condition holds."""
    if not condition:
        raise UserError(message)


def require_between(name: str, value: float, low: float, high: float) -> None:
    """Refuse a value outside the closed interval, and NaN."""
    require(low <= value <= high, f"{name} must be between {low} and {high}, not {value}.")


def require_at_least(name: str, value: float | None, low: float) -> None:
    """Refuse a value below `low`, and NaN. An option left at None passes."""
    require(value is None or value >= low, f"{name} must be at least {low}, not {value}.")
