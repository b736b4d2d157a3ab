"""Checks what people typed against msgspec types, and names the line that is wrong."""

from collections.abc import Mapping
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta
from msgspec.structs import FieldInfo

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.inputs import Entry, suggestion

# Each description completes "must be ...".
Count = Annotated[int, Meta(ge=1, description="at least 1")]
Amount = Annotated[float, Meta(ge=0, description="at least 0")]
Positive = Annotated[float, Meta(gt=0, description="above 0")]
Share = Annotated[float, Meta(ge=0, le=1, description="from 0 to 1")]


class Settings(msgspec.Struct, frozen=True, rename="kebab"):
    """A section of a file. A field `some_name` is its key `some-name`."""


def read(entry: Entry, annotation: Any) -> Any:
    """`Entry` reads the spelling, as msgspec takes neither `.5` nor `yes`; msgspec the bounds."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if NoneType in arguments:
        return read(entry, arguments[0])
    if origin is Mapping:
        return {key: read(item, arguments[1]) for key, item in entry.section().items()}
    if origin is Literal:
        return entry.choice(arguments)
    if annotation is bool:
        return entry.switch()
    number, bounds = arguments
    try:
        return msgspec.convert(entry.integer() if number is int else entry.number(), annotation)
    except msgspec.ValidationError:
        raise entry.error(f"must be {bounds.description}, not {entry.value}") from None


def fields_of(settings: type[Settings]) -> dict[str, FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(settings)}


def read_settings[T: Settings](settings: type[T], entries: Mapping[str, Entry], where: str) -> T:
    fields = fields_of(settings)
    for key, entry in entries.items():
        if key not in fields:
            hint = suggestion(key, fields) or f"; the keys here are {', '.join(fields)}"
            raise UserError(f"{entry.where}: unknown key {key!r}{hint}")
    if missing := [key for key, field in fields.items() if field.required and key not in entries]:
        raise UserError(f"{where}: missing {', '.join(missing)}")
    values = {key: read(entry, fields[key].type) for key, entry in entries.items()}
    return msgspec.convert(values, settings)
