"""Argument checks whose errors name the argument."""

import inspect
import math
import sys
from collections.abc import Collection, Iterable

LARGEST = sys.float_info.max  # an int can be finite and still too large for a float


def whole(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}")
    if value > LARGEST:
        raise ValueError(f"{name} is too large")
    return value


def number(name: str, value: object, *, positive: bool = False, most: float = math.inf) -> float:
    """A finite number from 0 to `most`."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (0 <= value <= most and value <= LARGEST) or (positive and value == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if most == math.inf else f"at most {most}"
        raise ValueError(f"{name} must be {lower} and {upper}, not {value!r}")
    return value


def wait(name: str, value: object) -> float | None:
    """Seconds to wait, or None for ever."""
    if (type(value) is float or type(value) is int) and 0 <= value <= LARGEST:
        return value  # as `number` would, at a quarter of the cost: this is on a call's path
    return None if value is None or value == math.inf else number(name, value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def optional_function(name: str, value: object) -> None:
    if value is not None and (not callable(value) or inspect.iscoroutinefunction(value)):
        raise TypeError(f"{name} must be a function, and not async: {value!r}")


def hashable(name: str, value: object) -> None:
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{name} must be hashable, not a {type(value).__name__}") from None


def known_options(callee: str, given: Iterable[str], known: Collection[str]) -> None:
    """For keyword arguments that are passed on, so that the error names what the user called."""
    for option in given:
        if option not in known:
            raise TypeError(f"{callee}() got an unexpected keyword argument {option!r}")
