"""Bulkheads by name, with common settings."""

import math
from collections import Counter
from collections.abc import Collection, ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, Unpack

from . import _checks, _shared
from ._bulkhead import (
    LIVE_SETTINGS,
    Bulkhead,
    BulkheadOptions,
    adopt,
    assign,
    assignments_of,
    catch_up,
    maker_of,
    options_of,
    runtime_of,
)
from ._copies import (
    Assignment,
    Assignments,
    OnePerProcess,
    Recipe,
    later_ones,
    mark_as_copy,
    receive,
)
from ._engine.quota import Quota, checked_quotas
from ._members import Members
from ._policies.auto import Auto
from ._warnings import FixedSettings, warn_of_copied_quota


class GroupOptions(BulkheadOptions, total=False):
    """`BulkheadGroup`'s keyword arguments, for whatever passes them on."""

    max_size: int


class _MemberSettings(NamedTuple):
    """What is pickled of a member."""

    name: str
    options: dict[str, Any]  # given to `group.bulkhead`
    assigned: Assignments

    @classmethod
    def of(cls, member: Bulkhead) -> Self:
        maker = maker_of(member)
        return cls(member.name, maker.options if maker else {}, assignments_of(member).copy())


class BulkheadGroup(Mapping[str, Bulkhead], FixedSettings, OnePerProcess):
    """Creates bulkheads on demand, and is a read-only mapping of them by name.

    `async with group` runs the task that ticks its members while their calls hang. Assigning
    `enforce`, `max_wait`, `min_limit`, `max_limit` or `quotas` sets it on all members, present
    and future. It pickles as its settings and those of its members, as a bulkhead does.

    Args:
        max_size: The most members of its own making. Beyond it, idle ones are forgotten.
        **defaults: `Bulkhead`'s keyword arguments, for the members that it creates. Each member
            has quotas, and a `shared` limit, of its own.
    """

    _fixed_settings = GroupOptions.__annotations__.keys() - LIVE_SETTINGS
    _live_settings = "it"

    def __init__(self, *, max_size: int = 10_000, **defaults: Unpack[BulkheadOptions]) -> None:
        _checks.known_options("BulkheadGroup", defaults, BulkheadOptions.__annotations__)
        self._members = Members(_checks.whole("max_size", max_size), dict(defaults))
        self._assigned: Assignments = {}  # live settings, which overrule a member's own
        _shared.check(defaults.get("shared"))
        # Holds the group's settings, and refuses bad ones now rather than at first use.
        defaults["shared"] = None
        self._template = Bulkhead("", **defaults)

    # A Mapping would be false when empty, and equal to any other empty group.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, name: str) -> Bulkhead:
        if (member := self._members.get(name)) is None:
            raise KeyError(name)
        return member

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._members.all()))

    def __len__(self) -> int:
        return len(self._members)

    # Snapshots, since another thread may make the group forget a member at any time.

    def items(self) -> ItemsView[str, Bulkhead]:
        return self._members.all().items()

    def values(self) -> ValuesView[Bulkhead]:
        return self._members.all().values()

    def add(self, bulkhead: Bulkhead) -> Bulkhead:
        """Make `bulkhead` a member for good, and return it."""
        if not isinstance(bulkhead, Bulkhead):
            raise TypeError(f"bulkhead must be a Bulkhead, not {bulkhead!r}")
        with self._members.lock:
            if self.get(bulkhead.name, bulkhead) is not bulkhead:
                raise ValueError(f"the group already has another bulkhead named {bulkhead.name!r}")
            for setting, assignment in self._assigned.items():
                _impose(bulkhead, setting, assignment)
            self._members.add(bulkhead, for_good=True)
        return bulkhead

    def bulkhead(self, name: str, **options: Unpack[BulkheadOptions]) -> Bulkhead:
        """The member of that name, made with `options` over the defaults if there is none.

        An existing member is left as it is, with a warning if `options` differ from its own.
        """
        _checks.known_options("BulkheadGroup.bulkhead", options, BulkheadOptions.__annotations__)
        with self._members.lock:
            member = self._members.use(name) or self._create(name, dict(options))
        if ignored := [key for key, value in options.items() if not self._has(member, key, value)]:
            self._members.warnings.once(
                frozenset(ignored),
                "bulkhead %r: group.bulkhead() ignored %s, since the member exists already or the"
                " setting was assigned on the group; pass options before its first call, or assign"
                " one of %s on the member",
                *(name, " and ".join(ignored), ", ".join(LIVE_SETTINGS)),
            )
        return member

    async def __aenter__(self) -> Self:
        self._members.adjuster.enter(self._members.trim)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._members.adjuster.leave()

    @property
    def enforce(self) -> bool:
        return self._template.enforce

    @enforce.setter
    def enforce(self, enforce: bool) -> None:
        self._assign("enforce", enforce)

    @property
    def max_wait(self) -> float | None:
        return self._template.max_wait

    @max_wait.setter
    def max_wait(self, max_wait: float | None) -> None:
        self._assign("max_wait", max_wait)

    @property
    def min_limit(self) -> int:
        return self._template.min_limit

    @min_limit.setter
    def min_limit(self, min_limit: int) -> None:
        self._assign("min_limit", min_limit)

    @property
    def max_limit(self) -> int:
        return self._template.max_limit

    @max_limit.setter
    def max_limit(self, max_limit: int) -> None:
        self._assign("max_limit", max_limit)

    @property
    def quotas(self) -> tuple[Quota, ...]:
        """Each member has buckets of its own."""
        return self._template.quotas

    @quotas.setter
    def quotas(self, quotas: Collection[Quota]) -> None:
        self._assign("quotas", checked_quotas(quotas))

    def _has(self, member: Bulkhead, option: str, value: object) -> bool:
        """Whether the member has that setting now, or was made with it."""
        known = [getattr(member, option)] if option in LIVE_SETTINGS else []
        if option not in self._assigned:
            known.append(options_of(member).get(option))
        if option == "shared":
            known.append(self._members.defaults.get("shared"))
        elif option == "policy" and None in known:
            known.append(Auto())
        return _comparable(value) in map(_comparable, known)

    def _assign(self, setting: str, value: object) -> None:
        with self._members.lock:
            setattr(self._template, setting, value)  # which checks it, and notes when
        self._spread(setting, assignments_of(self._template)[setting])

    def _spread(self, setting: str, assignment: Assignment) -> None:
        with self._members.lock:
            self._assigned[setting], self._members.defaults[setting] = assignment, assignment.value
            members = self.values()
        for member in members:
            _impose(member, setting, self._assigned[setting])

    def _create(self, name: str, options: dict[str, Any]) -> Bulkhead:
        settings = self._members.defaults | options
        settings |= self._member_defaults(settings)
        shared = None if "shared" in options else settings.pop("shared", None)
        if self._assigned.keys() & {"min_limit", "max_limit"}:
            settings |= self._bounds_for(settings)
        bulkhead = Bulkhead(name, **settings)
        runtime_of(bulkhead).warnings = self._members.warnings
        for setting, assignment in self._assigned.items():
            _impose(bulkhead, setting, assignment)
        has_own = options != self._member_defaults(self._members.defaults)
        adopt(bulkhead, _MadeBy(self, options if has_own else {}), shared)
        if self._is_copy:
            mark_as_copy(bulkhead)
        self._members.add(bulkhead, for_good=False)
        return bulkhead

    def _member_defaults(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """For a subclass: more settings for a new member, given those that it has."""
        return {}

    def _bounds_for(self, settings: dict[str, Any]) -> dict[str, int]:
        """A new member's bounds and first limit, given that the group has been assigned a bound."""
        low = _checks.whole("min_limit", settings.get("min_limit", self.min_limit), minimum=0)
        high = _checks.whole("max_limit", settings.get("max_limit", self.max_limit))
        if "min_limit" in self._assigned:
            low = max(1, self._assigned["min_limit"].value)  # 0 is imposed later, if it can be
        else:
            low = min(low, self.max_limit)
        high = self.max_limit if "max_limit" in self._assigned else max(high, low)
        bounds = {"min_limit": low, "max_limit": high}
        if (initial := settings.get("initial_limit")) is not None:
            bounds["initial_limit"] = max(low, min(high, _checks.whole("initial_limit", initial)))
        return bounds

    # Other processes.

    def __reduce__(self) -> tuple[Any, ...]:
        """A member that has only the group's settings is left for the copy to make on demand."""
        assigned, added = self._assigned.copy(), self._members.added()
        members = [_MemberSettings.of(member) for member in self.values()]
        special = [member for member in members if member.options or member.assigned != assigned]
        return _receive_group, (self._recipe(), assigned, added, special)

    def _reduce_member(self, member: Bulkhead) -> tuple[Any, ...]:
        return _receive_member, (self._recipe(), self._assigned.copy(), _MemberSettings.of(member))

    def _catch_up(self, assigned: Assignments, added: Collection[Bulkhead]) -> None:
        for setting, assignment in later_ones(assigned, self._assigned):
            assign(self._template, setting, assignment)
            self._spread(setting, assignment)
        for bulkhead in added:
            if (own := self.get(bulkhead.name)) is None:
                self.add(bulkhead)
            elif own is not bulkhead:
                message = (
                    "bulkhead %r: this process keeps the member that it had before group.add()"
                )
                self._members.warnings.once("added too late", message, bulkhead.name)
        if self._is_copy and self._members.defaults.get("shared") is None:
            warn_of_copied_quota(self._members.warnings, "a group of bulkheads", self.quotas)

    def _catch_up_member(self, settings: _MemberSettings) -> Bulkhead:
        # Only the options that are new here: an unpickled function never equals its last copy.
        known = {} if (own := self.get(settings.name)) is None else _MemberSettings.of(own).options
        new = {key: value for key, value in settings.options.items() if key not in known}
        return catch_up(self.bulkhead(settings.name, **new), settings.assigned)


@dataclass(slots=True)
class _MadeBy:
    group: BulkheadGroup
    options: dict[str, Any]

    def reduce(self, member: Bulkhead) -> tuple[Any, ...]:
        return self.group._reduce_member(member)  # noqa: SLF001


def _receive_group(
    recipe: Recipe[BulkheadGroup],
    assigned: Assignments,
    added: Collection[Bulkhead],
    members: Collection[_MemberSettings],
) -> BulkheadGroup:
    group = receive(recipe)
    group._catch_up(assigned, added)  # noqa: SLF001
    for member in members:
        group._catch_up_member(member)  # noqa: SLF001
    return group


def _receive_member(
    recipe: Recipe[BulkheadGroup], assigned: Assignments, member: _MemberSettings
) -> Bulkhead:
    return _receive_group(recipe, assigned, (), ())._catch_up_member(member)  # noqa: SLF001


def _comparable(setting: object) -> object:
    """The same for two ways of writing one setting."""
    if isinstance(setting, list | tuple | set | frozenset):
        return Counter(setting)
    if isinstance(setting, float) and type(setting) is not float:
        return repr(setting)  # a host's default `max_wait`, which passes for 0 and is not
    return None if setting == math.inf else setting


def _impose(member: Bulkhead, setting: str, assignment: Assignment) -> None:
    runtime = runtime_of(member)
    is_below_one = setting == "min_limit" and assignment.value == 0
    if is_below_one and not runtime.limiter.governor.can_leave_gaps:
        message = "bulkhead %r: its min_limit is 1 and not the group's 0, which needs policy=Auto()"
        runtime.warnings.once("min_limit=0", message, member.name)
        assignment = assignment._replace(value=1)
    assign(member, setting, assignment)


def members_of(group: BulkheadGroup) -> Members:
    """This module's door for the adapters and the metrics. Users have no need of it."""
    return group._members  # noqa: SLF001
