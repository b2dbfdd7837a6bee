"""Telling a user, once, that a setting of theirs has no effect."""

from collections.abc import Collection, Hashable
from typing import ClassVar

from ._journal import logger

# Ends each message about a cost that nothing would count.
NO_QUOTA_HAS_A_UNIT = (
    'no quota has a unit; add one such as quotas=[Quota(200_000, per=60, unit="tokens")]'
)


class Warnings:
    """A group's members share one, or a mistake would be logged for each of 10,000 hosts."""

    __slots__ = ("_given",)

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def once(self, topic: Hashable, message: str, *args: object) -> None:
        """`topic` must not come from outside the program, since it is kept."""
        if topic not in self._given:
            self._given.add(topic)
            logger.warning(message, *args)


def warn_of_copied_quota(warnings: Warnings, owner: str, quotas: Collection[object]) -> None:
    if quotas:
        warnings.once(
            "copied quota",
            "%s was copied to this process with its quota of %s, which is multiplied by the number"
            " of processes; to keep them all to one quota, pass"
            " shared=SharedLimit.from_url(url, name, quotas=...)",
            *(owner, " and ".join(map(str, quotas))),
        )


class FixedSettings:
    """Warns of an assignment to a name that is only an argument of the constructor."""

    _fixed_settings: ClassVar[Collection[str]]
    _live_settings: ClassVar[str]  # where to find those that can be assigned

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._fixed_settings and name not in vars(self):
            logger.warning(
                "assigning %s on a %s has no effect; pass it to the constructor. "
                "enforce, max_wait, min_limit, max_limit and quotas can be assigned on %s",
                *(name, type(self).__name__, self._live_settings),
            )
        super().__setattr__(name, value)
