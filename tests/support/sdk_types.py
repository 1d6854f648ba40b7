"""Tries all that an SDK's request type allows on a body, and finds what nobody has decided on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from partywall.errors import RequestError
from partywall.gateway.apis.fields import Fields
from partywall.gateway.apis.typed import Typed
from partywall.gateway.apis.validation import parse_body

_MADE_UP = "made_up"
_PLAIN = {int: 1, float: 1.0, bool: True, object: {}}
# These refuse whatever is unknown, and so show no decision.
_STOCK_REFUSALS = ("did you mean", "; use one of", "/docs lists")


def undecided_in(request_type, body, **needed):
    """By its place, what is wrong with each such field, member of a union or literal value.

    `needed` has the fields that the body requires and the SDK does not.
    """
    return dict(_Walk(body).below(request_type, "", lambda value: needed | value, ()))


def _members_of(kind):
    origin = get_origin(kind)
    if origin in (Annotated, Required, NotRequired):
        return _members_of(get_args(kind)[0])
    if origin in (Union, UnionType):
        members = [one for member in get_args(kind) for one in _members_of(member)]
        # Beside `str`, literals are only examples.
        return [one for one in members if not (str in members and get_origin(one) is Literal)]
    if origin is Literal:
        return [Literal[value] for value in get_args(kind)]
    return [] if kind is NoneType else [kind]


@cache
def _fields_of(kind):
    """Each name, with its type and whether it is required. A response's parts may be sent back."""
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        return {name: (hint, get_origin(hint) is Required) for name, hint in hints.items()}
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        fields = kind.model_fields.items()
        return {one.alias or name: (one.annotation, one.is_required()) for name, one in fields}
    return None


def _is_a_map(kind):
    return issubclass(get_origin(kind) or object, Mapping)


def _least(kind):
    kind = _members_of(kind)[0]
    if (fields := _fields_of(kind)) is not None:
        needed = (
            (name, hint) for name, (hint, is_due) in fields.items() if is_due or name == "type"
        )
        return {name: _least(hint) for name, hint in needed}
    if get_origin(kind) is Literal:
        return get_args(kind)[0]
    if get_origin(kind) is None:
        return _PLAIN.get(kind, "a")
    if _is_a_map(kind):  # one of numbers is by token id, and any other may be a tool
        return {"1": 1} if get_args(kind)[1] is int else {"name": "a"}
    return [_least(get_args(kind)[0])]


def _undeclared_in(part):
    if isinstance(part, Typed) and not part.is_served:
        yield from {part.type} - part.harmless_types
    elif isinstance(part, Fields):
        yield from part.model_extra.keys() - part.harmless - part.refused.keys()
        yield from _undeclared_in(list(vars(part).values()))
    elif isinstance(part, list):
        yield from (name for one in part for name in _undeclared_in(one))


@dataclass(frozen=True)
class _Verdict:
    problem: str = ""
    is_refused: bool = False
    passed_over: frozenset = frozenset()


@dataclass(frozen=True)
class _Walk:
    """In each method, `within(value)` gives a least request that has the value at the place."""

    body: type

    def verdict(self, request):
        try:
            parsed = parse_body(request, self.body)
        except RequestError as error:
            is_stock = any(words in str(error) for words in _STOCK_REFUSALS)
            has_a_reason = error.code == "unsupported_parameter" and not is_stock
            return _Verdict("" if has_a_reason else str(error), is_refused=True)
        unknown = ", ".join(sorted(set(_undeclared_in(parsed))))
        return _Verdict(
            unknown and f"nothing declares {unknown}", False, frozenset(parsed.passed_over())
        )

    def at(self, kind, place, within, outer):
        for member in _members_of(kind):
            value = _least(member)
            tag = value.get("type") or value.get("role") if isinstance(value, dict) else None
            is_literal = get_origin(member) is Literal
            own = f"{place}={value}" if is_literal else f"{place}({tag})" if tag else place
            verdict = self.verdict(within(value))
            names = {name.rpartition(".")[2] for name in verdict.passed_over}
            if verdict.problem and not isinstance(value, list):  # each kind of item is tried
                yield own, verdict.problem
            elif names & {place.rpartition(".")[2], tag}:
                continue
            elif is_literal:
                if (
                    isinstance(value, str)
                    and not verdict.is_refused
                    and self.verdict(within(_MADE_UP)) == verdict
                ):
                    yield own, "any value is taken in silence"
            elif member not in outer:
                yield from self.below(member, own, within, (*outer, member))

    def below(self, kind, place, within, outer):
        least = _least(kind)
        if (fields := _fields_of(kind)) is not None:
            # One that is refused for its first kind of source may be served with another.
            others = (least | {n: _least(m)} for n in least for m in _members_of(fields[n][0]))
            served = (one for one in [least, *others] if not self.verdict(within(one)).is_refused)
            least = next(served, least)
            verdict = self.verdict(within(least))
            if not verdict.is_refused and self.verdict(within(least | {_MADE_UP: 1})) == verdict:
                yield place, "any field is taken in silence"
                return
            for name, (hint, _) in fields.items():
                own = f"{place}.{name}".removeprefix(".")
                yield from self.at(hint, own, lambda v, n=name: within(least | {n: v}), outer)
        elif isinstance(least, list):
            yield from self.at(get_args(kind)[0], f"{place}[]", lambda v: within([v]), outer)
