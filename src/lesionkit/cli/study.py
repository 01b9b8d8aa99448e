"""`lesionkit study`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import lesionkit
from lesionkit.cli import options
from lesionkit.cli.options import define_option
from lesionkit.cli.printing import print_json, print_table
from lesionkit.cli.train import prepare_training
from lesionkit.errors import LesionkitError
from lesionkit.utils.text import format_truncated_list

_OPTIONS = {
    "seeds": define_option("The number of runs of each row.", "N", int),
    "steps": define_option("The number of steps of each run.", "N", int),
    "rows": define_option("Run only these rows.", "A,B"),
    "recipe": define_option("default, or paper for the models that have it.", "NAME"),
    "assignments": define_option("For each row whose model has the key.", "KEY=VALUE", list[str], name="--set"),
    "leak_free": define_option("Use the grouped split, not the paper's protocol.", None, bool, False, "--leak-free"),
    "teacher": define_option("Distill this run's predictions into every row's model.", "RUN"),
    "device": (options.Device, "auto"),
    "photographs": (options.Photographs, True),
    **options.LOCATION_OPTIONS,
}


@options.add_options(_OPTIONS)
def study(
    name: Annotated[str | None, Argument(metavar="NAME", help="A study or a TOML file. Without it, list them.")] = None,
    data: Annotated[str | None, Argument(metavar="DATA", help="The data, as `train` takes it.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="A new directory, or this study's own to resume.")] = None,
    *,
    json: options.Json = False,
    **keywords: Any,
) -> None:
    """Reproduce a paper's table, or your own, with the published values beside the measured ones."""
    from lesionkit.studies.declaration import list_studies, read_study

    if name is None:
        titles = {study_name: read_study(study_name).title for study_name in list_studies()}
        print_json(titles) if json else print_table(["study", "table"], titles.items())
        return
    read_study(name)  # rejects an unknown name before the slow import of torch
    if not (data and out):
        raise BadParameter("give DATA and --out DIR.")
    from lesionkit.studies.writers import CSV_FILE, LATEX_FILE, MARKDOWN_FILE, format_grid, list_notes

    overrides = options.parse_assignments(keywords.pop("assignments"))
    with prepare_training("The same command resumes the study."):
        table = lesionkit.study(name, data, out, options=overrides, **keywords)
    if json:
        print_json(asdict(table))
    else:
        header, *rows = format_grid(table)
        print(table.title)
        print_table(header, rows)
        print(*list_notes(table), f"Wrote {MARKDOWN_FILE}, {LATEX_FILE} and {CSV_FILE} in {out}.", sep="\n")
    if failed_rows := format_truncated_list(row.name for row in table.rows if row.error):
        raise LesionkitError(f"These rows failed: {failed_rows}. The table gives the causes. Run it again to retry.")
