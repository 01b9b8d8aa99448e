"""Creates an archive of run directories and exports, with their predictions, from synthetic images.

    python tests/compatibility/create_fixtures.py tests/compatibility/format-N.tar.xz

Run it in the first release that writes format N. An archive is created once, and never changed.
"""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

import lesionkit
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.training.step import TrainingStep
from lesionkit.utils.progress import logger

PERIOD = 251
MAX_TRAINED_VALUES = 8192
RECIPE = {"batch_size": 8, "precision": "float32", "learning_rate": 5e-3}
INVCNET = {"input_size": 32, "grid": 10, "channels": 16}
CAPSULES = {"input_size": 20, "channels": 8, "reconstruction": False}
PRETRAINED = {"pretrained": False, "input_size": 32, "compact": True}
DINO = PRETRAINED | {"input_size": 28, "start_size": 0, "depth": 2, "frozen": 1}
UNET = {"input_size": 32, "start_size": 0, "channels": 2}
# data, model, `--set` values and further arguments
RUNS = {
    "invcnet": ("classes", "invcnet", INVCNET, {"kind": "skin"}),
    "multilabel": ("labels", "invcnet", INVCNET, {"kind": "fundus"}),
    "sk-capsnet": ("classes", "sk-capsnet", CAPSULES | {"capsule_types": 2}, {}),
    "em-capsnet": ("classes", "em-capsnet", CAPSULES | {"primary_types": 2, "first_types": 4, "second_types": 4}, {}),
    "abinn": ("classes", "abinn", PRETRAINED, {"kind": "fundus"}),
    "dino": ("classes", "dino", DINO | {"constancy": True}, {"kind": "skin"}),
    "timm": ("classes", "timm/test_resnet", PRETRAINED, {}),
    "dino-masks": ("masks", "dino-masks", DINO, {"kind": "skin"}),
    "mcpunet": ("masks", "mcpunet", UNET | {"paths": 2, "branches": 2}, {}),
    "unet": ("masks", "unet", UNET, {}),
    "smp": ("masks", "smp/linknet/resnet18", PRETRAINED, {}),
    "folds": ("classes", "invcnet", INVCNET, {"folds": 2}),
}
EXPORTS = ("invcnet", "multilabel", "unet")


class Interrupted(Exception):
    pass


def freeze_large_tensors(step, model, *arguments, initialize=TrainingStep.__init__):
    """Make each large tensor periodic and constant, so that the archive compresses. The other tensors still learn."""
    for parameter in model.parameters():
        if parameter.numel() > MAX_TRAINED_VALUES:
            parameter.requires_grad_(False)
            parameter.copy_(parameter.flatten()[torch.arange(parameter.numel()) % PERIOD].view_as(parameter))
    initialize(step, model, *arguments)


def interrupt_after_first_epoch(record):
    if record.getMessage().startswith("epoch 1:"):
        raise Interrupted
    return True


def create_data():
    write_synthetic_lesions(Path("classes"), images_per_class=20, size=40)
    write_synthetic_lesions(Path("masks"), images_per_class=10, size=40, with_masks=True)
    write_synthetic_lesions(Path("new"), images_per_class=2, size=40, seed=1)
    Path("labels").mkdir()
    lines = ["image,dark,colored"]
    for index, path in enumerate(sorted(Path("classes").glob("*/*.jpg"))):
        shutil.copy(path, f"labels/{index}.jpg")
        lines.append(f"{index},{int('tan' not in path.parent.name)},{int('dark' not in path.parent.name)}")
    Path("labels/labels.csv").write_text("\n".join(lines))


def train_run(name, data, model, options, arguments, epochs=15):
    options = options | RECIPE
    lesionkit.train(data, f"runs/{name}", model=model, options=options, epochs=epochs, photographs=False, **arguments)


def create_fixtures():
    create_data()
    train_run("uninterrupted", *RUNS["invcnet"], epochs=2)
    logger.addFilter(interrupt_after_first_epoch)
    with contextlib.suppress(Interrupted):
        train_run("unfinished", *RUNS["invcnet"], epochs=2)
    logger.removeFilter(interrupt_after_first_epoch)
    TrainingStep.__init__ = freeze_large_tensors
    for name, settings in RUNS.items():
        train_run(name, *settings)
    for name in EXPORTS:
        lesionkit.export(f"runs/{name}", f"runs/{name}.onnx")
    for path in [*Path("runs").glob("*.onnx"), *(file.parent for file in Path("runs").rglob("reference.safetensors"))]:
        if path.name != "unfinished":
            suffix = "" if lesionkit.load(path).card.task == "segment" else ".csv"
            lesionkit.predict(path, "new", f"predictions/{path.relative_to('runs')}{suffix}")


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        create_fixtures()
        with tarfile.open(archive_path, "x:xz", preset=9) as archive:
            archive.add(".", filter=remove_owner)
