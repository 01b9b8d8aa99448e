"""`lesionkit check`."""

from typing import Annotated, Any

from typer import Option

import lesionkit
from lesionkit.cli import options
from lesionkit.cli.printing import print_json, print_table
from lesionkit.errors import LesionkitError
from lesionkit.reporting.text import describe_data

PageOutput = Annotated[str | None, Option(metavar="PAGE", help="An HTML file, which also shows the duplicates.")]


@options.add_options({**options.DATASET_OPTIONS, "photographs": (options.Photographs, True)})
def check(data: options.Data, out: PageOutput = None, *, json: options.Json = False, **keywords: Any) -> None:
    """Show the content of a dataset, and its problems."""
    result = lesionkit.check(data, out, **keywords)
    if json:
        print_json(result)
    else:
        print(*describe_data(result), sep="\n")
        if class_counts := result["class_counts"]:
            rows = ([name, *(counts[name] for counts in class_counts.values())] for name in result["classes"])
            print_table(["class", *class_counts], rows)
        if result["page"]:
            print(f"Page: {result['page']}")
    if result["problems"]:
        raise LesionkitError(" ".join(result["problems"]))
