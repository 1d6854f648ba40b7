"""Money is exact: a decimal string outside, and inside a whole number of a very small unit."""

from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Annotated, NamedTuple

from pydantic import PlainValidator, WithJsonSchema

# Prices have up to nine decimal places and are for a million tokens, so no cost needs more.
_PLACES = 15
_PLACES_GIVEN = 9
_MOST = 10**12
_TOKENS_PRICED = 10**6

Amount = int  # of 10 ** -_PLACES


def _decimal_text(value: object) -> str:
    problem = ValueError('it should be an amount from 0, such as "1.40", with no currency')
    if type(value) not in (str, int, float):
        raise problem
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        raise problem from None
    if not number.is_finite() or number.is_signed():
        raise problem
    if number >= _MOST or not -_PLACES_GIVEN <= int(number.as_tuple().exponent) <= _PLACES:
        raise ValueError(f"it should be under {_MOST:,}, with up to {_PLACES_GIVEN} decimal places")
    return f"{number:f}"


Money = Annotated[
    str,
    PlainValidator(_decimal_text),
    WithJsonSchema({"type": "string", "pattern": r"^\d+(\.\d+)?$", "examples": ["100.00"]}),
]


@lru_cache(maxsize=2**14)  # each request asks for its tenant's budget
def amount_of(text: str) -> Amount:
    whole, _, fraction = text.partition(".")
    return int(whole + fraction.ljust(_PLACES, "0"))


def spelled(amount: Amount) -> str:
    if amount < 0:
        return f"-{spelled(-amount)}"
    digits = str(amount).zfill(_PLACES + 1)
    return f"{digits[:-_PLACES]}.{digits[-_PLACES:]}".rstrip("0").rstrip(".")


class Price(NamedTuple):
    """Of a million tokens."""

    input: str = "0"
    cached_input: str = "0"
    output: str = "0"

    @classmethod
    def from_text(cls, text: str) -> "Price":
        return cls(*text.split())

    def text(self) -> str:
        return " ".join(self)

    def cost(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Amount:
        """The cached tokens are among the prompt's."""
        fresh, cached, output = _for_one_token(self)
        uncached = prompt_tokens - cached_tokens
        return fresh * uncached + cached * cached_tokens + output * completion_tokens


FREE = Price()


@lru_cache(maxsize=1024)
def _for_one_token(price: Price) -> list[Amount]:
    return [amount_of(text) // _TOKENS_PRICED for text in price]
