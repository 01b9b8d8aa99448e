"""The public datasets' label files, with empty placeholder images, which `read_dataset` never opens."""

import shutil

import pandas as pd
import pytest

from lesionkit.config.options import DataOptions
from lesionkit.data.dataset import TargetType
from lesionkit.data.readers.discovery import read_dataset
from lesionkit.data.readers.odir import CLASSES, classify_keyword
from lesionkit.data.splitting.protocols import split_by_protocol

ODIR_WORKBOOK = "ODIR-5K_Training_Annotations(Updated)_V2.xlsx"


def read_label_files(real_data, directory, names, images):
    for name in names:
        shutil.copy(real_data / "label-files" / name, directory)
    for image in images:
        (directory / image).touch()
    return read_dataset(directory, DataOptions(), set(TargetType))


@pytest.mark.parametrize(
    ("layout", "names", "counts"),
    [
        (
            "ISIC 2018",
            [f"ISIC2018_Task3_{name}.csv" for name in ("Training_GroundTruth", "Training_LesionGroupings")],
            {"MEL": 1113, "NV": 6705, "DF": 115},
        ),
        ("ISIC 2018", ["ISIC2018_Task3_Validation_GroundTruth.csv"], {"MEL": 21, "NV": 123}),
        ("ISIC 2019", ["ISIC_2019_Training_GroundTruth.csv", "ISIC_2019_Training_Metadata.csv"], {"MEL": 4522}),
        ("ISIC 2020", ["ISIC_2020_Training_GroundTruth_v2.csv"], {}),
        ("ISIC Archive", ["isic-archive-2024/metadata.csv"], {"vascular lesion": 14, "melanoma": 91}),
        ("ISIC Archive", ["isic-archive-2026/metadata.csv"], {"Benign soft tissue proliferations - Vascular": 14}),
    ],
)
def test_isic_tables_give_published_counts_and_metadata(real_data, tmp_path, layout, names, counts):
    source = pd.concat([pd.read_csv(real_data / "label-files" / name, index_col=0) for name in names], axis=1)
    dataset = read_label_files(real_data, tmp_path, names, source.index + ".jpg")
    assert (dataset.layout, dataset.target_type) == (layout, TargetType.SINGLE_LABEL)
    assert (len(dataset), dataset.notes) == (len(source), ())
    actual = dict(zip(dataset.classes, dataset.labels.sum(axis=0), strict=True))
    assert actual.items() >= (counts or source["benign_malignant"].value_counts().to_dict()).items()
    for field, header in (("lesion", "lesion_id"), ("patient", "patient_id"), ("sex", "sex")):
        if header in source:
            assert dataset.rows[field].tolist() == source[header].sort_index().fillna("").tolist()


def test_odir_keywords_map_to_expected_classes(real_data):
    keywords = pd.read_csv(real_data / "label-files/odir-keywords.csv")
    expected = [name if name in CLASSES else None for name in keywords["class"]]
    assert [classify_keyword(keyword) for keyword in keywords["keyword"]] == expected


def test_union_of_odir_eye_labels_equals_official_patient_labels(real_data, tmp_path):
    source = pd.read_excel(real_data / "label-files" / ODIR_WORKBOOK, engine="calamine", index_col="ID")
    dataset = read_label_files(real_data, tmp_path, [ODIR_WORKBOOK], [*source["Left-Fundus"], *source["Right-Fundus"]])
    patients = pd.DataFrame(dataset.labels, columns=dataset.classes).groupby(dataset.rows["patient"].astype(int)).max()
    diseases = list(CLASSES[1:])
    assert len(patients) >= len(source) - 5
    assert (patients[diseases] != source.loc[patients.index, diseases]).any(axis=1).sum() <= 1


def test_ham10000_protocol_has_828_test_images(real_data):
    dataset = read_dataset(real_data / "ham10000", DataOptions(), set(TargetType))
    split = split_by_protocol("ham10000-828", dataset, dataset.rows["lesion"].to_numpy(), seed=0).split
    is_nevus = dataset.labels[split == "test", dataset.classes.index("nv")]
    assert (len(is_nevus), round(100 * is_nevus.mean(), 1)) == (828, 80.1)
