"""`demo`: a complete training run on synthetic images, with no download."""

from itertools import count
from pathlib import Path

from lesionkit.api.train import train
from lesionkit.config.options import PathLike
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.runs.directory import RunDirectory, require_empty
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.progress import logger


@validate_arguments
def demo(out: PathLike | None = None) -> RunDirectory:
    """Generate synthetic lesion images, and train and test InvCNet on them.

    Args:
        out: A new or empty directory for the images and the run. By default runs/demo, or runs/demo-N if that exists.

    Returns:
        The finished run, in `out`/run.
    """
    candidates = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
    output_directory = Path(out) if out else next(path for path in candidates if not path.exists())
    require_empty(output_directory)
    data = output_directory / "synthetic-lesions"
    logger.info(f"Generating synthetic images in {data}. They show no real lesion, and the scores say nothing of skin.")
    write_synthetic_lesions(data, images_per_class=200)
    return train(data, output_directory / "run", model="invcnet", epochs=6, options={"input_size": 64})
