"""`lesionkit cache`."""

from typing import Annotated

from typer import Option

from lesionkit.cli import options
from lesionkit.cli.printing import print_json


def cache(clear: Annotated[bool, Option("--clear", help="Clear it.")] = False, json: options.Json = False) -> None:
    """Show or clear the cache of decoded images."""
    from lesionkit.data.cache_store import clear_cache, get_cache_directory, get_cache_size

    if clear:
        clear_cache()
    directory, size = str(get_cache_directory()), get_cache_size()
    print_json({"folder": directory, "bytes": size}) if json else print(f"{directory} holds {size / 1e6:,.0f} MB.")
