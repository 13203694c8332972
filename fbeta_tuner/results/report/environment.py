"""The Jinja environment of the report and the gallery."""

import functools

import jinja2

from fbeta_tuner.results.tables import format_value
from fbeta_tuner.utils.errors import format_count


@functools.cache
def create_environment() -> jinja2.Environment:
    """Return the environment, which escapes every variable."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fbeta_tuner.results.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"format_value": format_value, "format_count": format_count}
    return environment
