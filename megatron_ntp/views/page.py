"""Writes the pages in `templates/`. They hold no script and load nothing."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from megatron_ntp.errors import UserError
from megatron_ntp.views.tables import printable

_TEMPLATES = Environment(
    loader=PackageLoader("megatron_ntp.views"),
    autoescape=True,
    # Escaping leaves control characters in, and lone surrogates, which UTF-8 cannot hold.
    finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **values: object) -> None:
    page = _TEMPLATES.get_template(template).render(values)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
