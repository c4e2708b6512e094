"""Python values as the JSON data that rubrics are written in."""

import dataclasses
import math
import sys
from collections.abc import Mapping, Set
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_EXACT_IN_A_FLOAT = 2**53


def as_data(value: object, strict: bool = False) -> Any:
    """A copy in which a Decimal is a number, a date is ISO text, a set is a sorted list and a dataclass is a mapping.

    A value of a type that has no such form becomes the type's name, or with `strict` raises TypeError.
    """
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Mapping):
        return {key if type(key) in (str, int) else str(as_data(key)): as_data(v, strict) for key, v in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item, strict) for item in value]
    if isinstance(value, float | Decimal | Fraction):
        return _number(value)
    if isinstance(value, Set):
        items = [as_data(item, strict) for item in value]
        return sorted(items, key=lambda item: (item, "") if isinstance(item, int | float) else (math.inf, str(item)))
    if isinstance(value, Enum):
        return as_data(value.value, strict)
    if dataclasses.is_dataclass(value):
        return {field.name: as_data(getattr(value, field.name), strict) for field in dataclasses.fields(value)}
    if isinstance(value, BaseModel):
        return as_data(value.model_dump(), strict)
    if hasattr(value, "tolist"):  # numpy and array
        return as_data(value.tolist(), strict)
    try:
        return to_jsonable_python(value, bytes_mode="hex")
    except ValueError:
        if strict:
            raise TypeError(f"a record cannot hold a {type(value).__name__}; use data or a dataclass") from None
        return f"<{type(value).__name__}>"


def _number(value: float | Decimal | Fraction) -> float | None:
    """JSON has neither NaN nor infinity, and a sum that overflowed must still be above every limit."""
    number = float(value)
    if not math.isfinite(number):
        return None if math.isnan(number) else math.copysign(sys.float_info.max, number)
    return int(value) if isinstance(value, Decimal) and abs(number) > _EXACT_IN_A_FLOAT else number
