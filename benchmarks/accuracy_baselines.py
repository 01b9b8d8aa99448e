"""The baselines of the default recipe: conventional ResNet-18 fine-tuning, and tuned DINOv2 fine-tuning.

Both are plain loops on timm and smp. They take lesionkit's split, and score the test images in the same way.
"""

import itertools
import math
import time

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.nn import functional
from torchvision import tv_tensors
from torchvision.transforms import v2

from lesionkit.data.cache import load_cached_images
from lesionkit.data.io.images import Preprocessing
from lesionkit.data.io.masks import read_mask, restore_mask
from lesionkit.hardware import autocast, select_precision
from lesionkit.metrics.segmentation import compute_overlap_metrics
from lesionkit.models.spec import convert_pixels
from lesionkit.training.augmentation import RANDOM_VALUE_COUNT, Augmentation, augment_batch

CPU = torch.device("cpu")
NORMALIZE = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def iterate_timed_steps(optimizer, minutes):
    """Set the learning rates (5% warmup, then cosine decay) and yield the completed fraction of `minutes`.

    The clock is CPU time per thread, so that other processes cannot shorten a baseline's training.
    """
    peak_rates, start_time = [group["lr"] for group in optimizer.param_groups], time.process_time()
    while (progress := (time.process_time() - start_time) / torch.get_num_threads() / (60 * minutes)) < 1:
        for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
            group["lr"] = peak_rate * min(progress / 0.05, (1 + math.cos(math.pi * progress)) / 2)
        yield progress


def compute_loss(logits, targets, weight=None):
    loss = functional.cross_entropy(logits, targets, weight)
    return loss if logits.ndim == 2 else loss + smp.losses.JaccardLoss("multiclass")(logits, targets)


@torch.no_grad()
def compute_test_score(data, cached_images, predict):
    """Return the test split's balanced accuracy or mean Jaccard. `predict` maps images in [0, 1] to logits."""
    dataset, indices = data.loaded.dataset, np.flatnonzero(data.split == "test")
    chunks = np.array_split(indices, math.ceil(len(indices) / 16))
    logits = torch.cat([predict(convert_pixels(torch.tensor(cached_images.pixels[chunk]))).float() for chunk in chunks])
    if not dataset.has_masks:
        return balanced_accuracy_score(dataset.labels[indices].argmax(1), logits.argmax(1))
    scores = []
    for index, probabilities in zip(indices, logits.softmax(1).numpy(), strict=True):
        geometry = cached_images.geometries[index]
        target = read_mask(dataset.rows["mask"][index], dataset.mask_values, geometry, dataset.rows["image"][index])
        scores.append(compute_overlap_metrics(target, restore_mask(probabilities, geometry), 2)[0, 0])
    return float(np.mean(scores))


def train_resnet_baseline(data, minutes):
    """Train a pretrained ResNet-18, and return its test score and the number of images that it trained on.

    The recipe is 224 px, float32, torchvision's transforms, a class-weighted loss and AdamW at 1e-3.
    """
    dataset, indices = data.loaded.dataset, np.flatnonzero(data.split == "train")
    cached_images, has_masks = load_cached_images(dataset, Preprocessing(224)), dataset.has_masks
    augmentations = [v2.RandomResizedCrop(224, (0.6, 1)), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
    transform = v2.Compose([*augmentations, v2.ColorJitter(0.15, 0.15, 0.15), v2.ToDtype(torch.float32, scale=True)])

    def load_example(index):
        target = (
            tv_tensors.Mask(cached_images.masks[index].astype(int)) if has_masks else dataset.labels[index].argmax()
        )
        return transform(v2.functional.to_image(Image.fromarray(cached_images.pixels[index])), target)

    if has_masks:
        model, weight = smp.Unet("tu-resnet18", encoder_weights=True, classes=2), None
    else:
        model = timm.create_model("resnet18", pretrained=True, num_classes=len(dataset.classes))
        weight = torch.tensor(1 / dataset.labels[indices].sum(0), dtype=torch.float32)
    loader = torch.utils.data.DataLoader(
        indices,
        16 if has_masks else 32,
        shuffle=True,
        collate_fn=lambda batch: torch.utils.data.default_collate([*map(load_example, batch)]),
    )
    optimizer, image_count = torch.optim.AdamW(model.parameters(), 1e-3), 0
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _, (images, targets) in zip(iterate_timed_steps(optimizer, minutes), batches, strict=False):
        optimizer.zero_grad()
        compute_loss(model(NORMALIZE(images)), targets.as_subclass(torch.Tensor), weight).backward()
        optimizer.step()
        image_count += len(images)
    model.eval()
    return compute_test_score(data, cached_images, lambda images: model(NORMALIZE(images))), image_count


class DinoBaseline(nn.Module):
    """DINOv2-small with its first four blocks frozen. For masks, 126x168 and three convolutions on blocks 6 and 12."""

    def __init__(self, class_count, has_masks):
        super().__init__()
        self.has_masks = has_masks
        self.backbone = timm.create_model(
            "vit_small_patch14_dinov2", pretrained=True, dynamic_img_size=True, img_size=168
        )
        self.backbone.requires_grad_(False).blocks[4:].requires_grad_(True)
        self.head = nn.Linear(768, class_count)
        if has_masks:
            first, second = (
                nn.Sequential(
                    nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU()
                )
                for in_channels, out_channels in ((768, 128), (128, 64))
            )
            upsample = nn.Upsample(scale_factor=2, mode="bilinear")
            self.head = nn.Sequential(first, upsample, second, upsample, nn.Conv2d(64, class_count, 3, padding=1))
        else:
            nn.init.zeros_(self.head.weight)

    def forward(self, images):
        if not self.has_masks:
            tokens = self.backbone.forward_features(NORMALIZE(images))
            return self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
        resized = functional.interpolate(NORMALIZE(images), (126, 168), mode="bilinear", antialias=True)
        feature_maps = self.backbone.forward_intermediates(resized, [5, 11], norm=True, intermediates_only=True)
        return functional.interpolate(self.head(torch.cat(feature_maps, 1)), images.shape[2:], mode="bilinear")


def train_dino_baseline(data, minutes):
    """Train `DinoBaseline`, and return its test score and the number of images that it trained on.

    The recipe is layer-wise decay 0.8 from 1e-4, 112 px then 168 px, sampling by count^-0.6 and a logit-adjusted loss.
    """
    dataset, indices = data.loaded.dataset, np.flatnonzero(data.split == "train")
    has_masks, is_fundus = dataset.has_masks, dataset.modality == "fundus"
    cached_images = load_cached_images(dataset, Preprocessing(168, crop_borders=is_fundus))
    model, precision = DinoBaseline(len(dataset.classes), has_masks), select_precision("auto", CPU)
    groups = [{"params": model.backbone.blocks[n].parameters(), "lr": 1e-4 * 0.8 ** (11 - n)} for n in range(4, 12)]
    optimizer = torch.optim.AdamW([*groups, {"params": model.head.parameters(), "lr": 1e-3}], fused=True)
    augmentation = Augmentation(
        180, mirror=True, zoom=0.2, shift=0.06, color_jitter=0.15, channel_jitter=0.04, padding="reflection"
    )
    if is_fundus:
        augmentation = Augmentation(
            20, mirror=True, zoom=0.08, shift=0.03, color_jitter=0.15, channel_jitter=0.04, padding="zeros"
        )
    weights, prior = torch.ones(len(indices)), 0
    if not has_masks:
        labels = torch.tensor(dataset.labels.argmax(1))
        counts = labels[indices].bincount().float()
        weights, prior = counts[labels[indices]] ** -0.6, 0.4 * counts.log()
    image_count = 0
    for progress in iterate_timed_steps(optimizer, minutes):
        batch = indices[torch.multinomial(weights, 16 if has_masks else 32)]
        images, targets = augment_batch(
            torch.tensor(cached_images.pixels[batch]),
            torch.tensor(cached_images.masks[batch]) if has_masks else None,
            torch.rand(len(batch), RANDOM_VALUE_COUNT) * 2 - 1,
            augmentation,
            112 if progress < 0.6 and not has_masks else 168,
        )
        with autocast(CPU, precision):
            logits = model(images)
        optimizer.zero_grad()
        compute_loss(logits.float() + prior, targets if has_masks else labels[batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        image_count += len(batch)
    model.eval()
    axes = (3,) if is_fundus else (2, 3)

    def predict_with_flips(images):
        with autocast(CPU, precision):
            flipped = model(images.flip(axes))
            return (model(images) + (flipped.flip(axes) if has_masks else flipped)) / 2

    return compute_test_score(data, cached_images, predict_with_flips), image_count
