import numpy as np
import torch
from PIL import Image

import lesionkit
from lesionkit.data.io.images import Preprocessing, preprocess_image
from lesionkit.data.io.listing import list_images
from lesionkit.inference.ood import STATISTIC_COUNT, compute_image_statistics, describe_flag_rate, fit_ood_detector
from lesionkit.models.spec import convert_pixels


def test_detector_computes_mahalanobis_distance_and_flags_one_percent():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(STATISTIC_COUNT, STATISTIC_COUNT)) + 8 * np.eye(STATISTIC_COUNT)
    training, validation, test = (rng.normal(size=(size, STATISTIC_COUNT)) @ mixing for size in (20_000, 3000, 20_000))
    detector = fit_ood_detector(torch.tensor(training).float(), torch.tensor(validation).float())
    distances = detector.compute_distance(torch.tensor(test).float()).numpy()
    centered = test - training.mean(0)
    ratios = distances / np.sqrt((centered @ np.linalg.inv(np.cov(training.T)) * centered).sum(1))
    assert ratios.std() < 0.01 * ratios.mean()
    assert 0.005 < (distances > 1).mean() < 0.015
    assert "1.0%" in describe_flag_rate(3000)


def test_blank_and_noise_images_are_flagged_and_dataset_images_are_not(class_dataset, trained_run, tmp_path):
    for level in (0, 128, 255):
        Image.new("L", (80, 80), level).save(tmp_path / f"{level}.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (80, 80, 3), np.uint8)).save(tmp_path / "noise.png")
    predictor = lesionkit.load(trained_run.path)
    assert [prediction.unfamiliar for prediction in predictor.predict(tmp_path)] == [True] * 4
    assert not any(prediction.unfamiliar for prediction in predictor.predict(class_dataset))


def test_detector_of_downscaled_images_does_not_flag_full_size_images(real_data):
    def compute_statistics(paths):
        pixels = np.stack([preprocess_image(path, Preprocessing(160))[0] for path in paths])
        return compute_image_statistics(convert_pixels(torch.tensor(pixels)))

    downscaled = compute_statistics(list_images(real_data / "ham10000")[::12])
    detector = fit_ood_detector(downscaled[::2], downscaled[1::2])
    assert detector.compute_distance(compute_statistics((real_data / "full-size").glob("ISIC_???????.jpg"))).max() < 1
