"""`lesionkit predict`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import lesionkit
from lesionkit.cli import options
from lesionkit.cli.printing import OOD_REASON, print_json, raise_for_unreadable
from lesionkit.utils.text import format_truncated_list

if TYPE_CHECKING:
    from lesionkit.api.predict import PredictionSummary
    from lesionkit.tasks.types import Prediction


def predict(
    model: options.Model,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Image files or directories.")],
    out: Annotated[str, Option(metavar="F", help="A CSV file, or a directory for masks.")],
    format: Annotated[Literal["table", "isic", "odir"], Option(help="A table, or a submission format.")] = "table",
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Classify or segment new images."""
    summary = lesionkit.predict(model, paths, out, format=format, device=device)
    if json:
        print_json({"out": out, "unfamiliar": summary.unfamiliar, **asdict(summary)})
    else:
        _print_summary(summary, out)
    raise_for_unreadable(summary.errors, summary.images)


def _print_summary(summary: "PredictionSummary", output_path: str) -> None:
    from lesionkit.runs.card import NOTICE

    for prediction in summary.first:
        print(f"{prediction.image}: {_describe_prediction(prediction)}")
    counts = f"{summary.images:,}; out-of-distribution: {summary.unfamiliar:,}; unreadable: {len(summary.errors):,}"
    print(f"Wrote {output_path}. Images: {counts}.")
    if summary.unfamiliar and summary.first[0].geometry:  # unlike a table, mask files have no `unfamiliar` column
        names = format_truncated_list(summary.unfamiliar_images)
        print(f"Do not rely on the masks of {names}. --json lists all out-of-distribution images.")
    if any(item.most_probable not in ("", item.prediction) for item in summary.first if not item.unfamiliar):
        print("Predictions follow the model's decision rule, which can favor a rare class over the most probable one.")
    print(NOTICE)


def _describe_prediction(prediction: "Prediction") -> str:
    if prediction.unfamiliar:
        return f"{'its mask is unreliable' if prediction.geometry else 'no prediction'}, because {OOD_REASON}"
    labels, probabilities = prediction.labels, prediction.probabilities or {}
    details = [
        f"{name if len(labels) > 1 else 'probability'} {probabilities[name]:.2f}"
        for name in labels
        if name in probabilities
    ]
    if prediction.most_probable not in ("", prediction.prediction):
        details.append(f"most probable is {prediction.most_probable}")
    if prediction.conformal_set is not None and set(prediction.conformal_set) != set(labels):
        details.append(f"conformal set: {', '.join(prediction.conformal_set)}")
    return prediction.prediction + (f" ({'; '.join(details)})" if details else "")
