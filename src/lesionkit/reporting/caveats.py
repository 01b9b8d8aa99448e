"""The caveats on a run's score. A predictor reports them too, so this module has no heavy imports."""

from lesionkit.data.synthetic import CLASSES as SYNTHETIC_CLASSES
from lesionkit.reporting.text import UNGROUPED_CAVEAT
from lesionkit.runs.manifest import RunManifest


def list_caveats(manifest: RunManifest) -> list[str]:
    """Return the warnings that accompany the score of the run that `manifest` describes."""
    data, caveats = manifest.data, []
    if set(manifest.classes) & set(SYNTHETIC_CLASSES):
        caveats.append("The images are synthetic. They show no real lesion, so the score does not apply to real skin.")
    if manifest.settings.split_options.protocol or data["grouped_by"] == "image":
        caveats.append(data["description"])
    return caveats + [UNGROUPED_CAVEAT] * data["ungrouped"]
