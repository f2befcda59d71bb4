"""The base model for recipe tables, and validation errors that refer to the user's TOML keys."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from memorability_core.errors import ErrorCode, MemorabilityError

T = TypeVar("T")
# The candidate values of a hyperparameter in a grid search. A scalar is wrapped in a list.
SearchGrid = Annotated[
    list[T], Field(min_length=1), BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]
_EXPECTED_BY_ERROR_TYPE = {
    "model_type": "a table, in { } or under a [heading]",
    "dict_type": "a table, in { } or under a [heading]",
    "list_type": "a list, in [ ] or under [[headings]]",
    "string_type": "a quoted string",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "too_short": "at least one value",
}


def create_recipe_error(message: str) -> MemorabilityError:
    return MemorabilityError(ErrorCode.INVALID_RECIPE, message)


def format_unknown_name(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """Return a message that `name` is not a valid `kind`, suggesting a close match or all `valid_names`."""
    choices = list(valid_names)
    close_matches = difflib.get_close_matches(name.lower(), choices, 1)
    advice = f"Did you mean `{close_matches[0]}`?" if close_matches else f"Choose from: {', '.join(choices)}."
    return f"there is no {kind} `{name}`. {advice}"


class StrictModel(BaseModel, frozen=True, allow_inf_nan=False):
    """A frozen model that rejects unknown keys, NaN and infinity."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else []:
            if key not in cls.model_fields:
                raise ValueError(format_unknown_name("key", str(key), cls.model_fields))
        return values


def _get_error_location(error: ErrorDetails, values: Any) -> tuple[list[str], str]:
    """Return the names of the heads and inputs in `values` that enclose `error`, and its dotted key there."""
    table_names: list[str] = []
    keys: list[str] = []
    for component in error["loc"]:
        if isinstance(values, Mapping) and (component in values or error["type"] == "missing"):
            values, keys = values.get(component), [*keys, str(component)]
        elif (
            isinstance(values, list) and isinstance(component, int) and isinstance(values[component], Mapping)
        ):
            name = (values := values[component]).get("name") or values.get("feature")
            table_names.append(
                f"the {keys[-1].removesuffix('s')} " + (f'"{name}"' if name else f"number {component + 1}")
            )
            keys = []
    return table_names, ".".join(keys)


def _describe_expected_value(error: ErrorDetails) -> str:
    """Return the expected value for `error`, such as "an integer", derived from pydantic's message."""
    description = re.split(", unable|, got", error["msg"].removeprefix("Input should be "))[0]
    description = description.replace("a valid integer", "an integer").replace("valid ", "")
    return _EXPECTED_BY_ERROR_TYPE.get(
        error["type"], f"a number {description}" if "_than" in error["type"] else description
    )


def validate_table[M: BaseModel](model: type[M], values: Mapping[str, Any], context: str) -> M:
    """Return `values` validated as `model`, or raise `invalid_recipe` for the first validation error.

    The message starts with `context`, such as the recipe's file name.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        table_names, key = error_location = _get_error_location(first_error, values)
        if first_error["type"] == "value_error":
            table_names, message = [*table_names, *[f"`{key}`"] * bool(key)], str(first_error["ctx"]["error"])
        elif first_error["type"] == "missing":
            message = f"`{key}` is missing."
        else:
            # A key with a union type has one error per member type.
            expected = dict.fromkeys(
                _describe_expected_value(details)
                for details in error.errors()
                if _get_error_location(details, values) == error_location
            )
            message = f"`{key}` has {first_error['input']!r:.60}, and needs {' or '.join(expected)}."
        raise create_recipe_error(f"{', in '.join([context, *table_names])}: {message}") from error
