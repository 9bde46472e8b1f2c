"""Errors caused by invalid input. The commands print them without a traceback."""

from collections.abc import Collection, Mapping


class UserError(ValueError):
    """Invalid input. The message names the file or option, and how to fix it."""


def require_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{option}={value} is not known. Choose one of: {', '.join(choices)}.")


def get_choice[T](option: str, value: str, choices: Mapping[str, T]) -> T:
    require_choice(option, value, choices)
    return choices[value]
