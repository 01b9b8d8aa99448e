"""Epoch time of a conventional ResNet-18 pipeline: ImageFolder, torchvision transforms, a DataLoader and float32."""

import time

import timm
import torch
from torch.nn import functional
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2


def measure_epoch_seconds(data_directory, worker_count):
    """Return the seconds of the second epoch on the subdirectory train, including validation on val."""
    conversions = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    augmentations = [v2.RandomResizedCrop(224, (0.6, 1)), v2.RandomHorizontalFlip(), v2.RandomRotation(180)]
    transforms = {"train": [*augmentations, v2.ColorJitter(0.15, 0.15, 0.15)], "val": [v2.Resize((224, 224))]}
    training_loader, validation_loader = (
        torch.utils.data.DataLoader(
            ImageFolder(data_directory / split, v2.Compose([*steps, *conversions])),
            batch_size=32,
            shuffle=split == "train",
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            multiprocessing_context="fork" if worker_count else None,
        )
        for split, steps in transforms.items()
    )
    model = timm.create_model("resnet18", num_classes=2)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(2):
        start_time = time.perf_counter()
        model.train()
        for images, labels in training_loader:
            optimizer.zero_grad()
            functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.inference_mode():
            for images, _ in validation_loader:
                model(images)
    return time.perf_counter() - start_time
