import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lesionkit.data.splitting.groups import assign_groups
from lesionkit.data.splitting.stratification import assign_groups_to_splits
from lesionkit.errors import LesionkitError
from tests.data.helpers import split_directory, write_images, write_lines

FRACTIONS = (0.7, 0.15, 0.15)


@pytest.fixture(scope="module")
def ham10000_directory(tmp_path_factory):
    """80 images: 20 lesions with two, and 40 with one."""
    directory = tmp_path_factory.mktemp("ham")
    lesions = [index // 2 if index < 40 else index for index in range(80)]
    write_images(directory, *(f"ISIC_{index}.png" for index in range(80)))
    rows = (f"H{lesion},ISIC_{index},{'nv' if lesion % 4 else 'mel'},histo" for index, lesion in enumerate(lesions))
    write_lines(directory / "metadata.csv", "lesion_id,image_id,dx,dx_type", *rows)
    return directory


def get_splits(data):
    return dict(zip(data.loaded.dataset.rows["image"], data.split.tolist(), strict=True))


def test_groups_are_connected_components():
    rows = pd.DataFrame(
        [("a", "P1", ""), ("b", "p1", "L1"), ("c", "", "L1"), ("d", "", ""), ("e", "", ""), ("f", "P2", "")],
        columns=["image", "patient", "lesion"],
    )
    assert assign_groups(rows, np.array([[2, 3]])).tolist() == ["patient P1"] * 4 + ["image e", "patient P2"]


def test_small_lesion_numbers_do_not_link_patients():
    rows = pd.DataFrame([("a", "P1", "1"), ("b", "P2", "1")], columns=["image", "patient", "lesion"])
    assert len(set(assign_groups(rows, np.zeros((0, 2), int)))) == 2


@given(st.integers(0, 2**32), st.integers(1, 80), st.integers(1, 5))
def test_assignment_keeps_groups_whole_trains_every_class_and_ignores_order(seed, count, classes):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, count, count).astype(str)
    labels = rng.random((count, classes)) < rng.random(classes) ** 2
    indices = assign_groups_to_splits(groups, labels, FRACTIONS, seed)
    assert len(set(zip(groups, indices, strict=True))) == len(set(groups))
    assert np.array_equal(labels[indices == 0].any(axis=0), labels.any(axis=0))
    order = rng.permutation(count)
    assert np.array_equal(assign_groups_to_splits(groups[order], labels[order], FRACTIONS, seed), indices[order])


def test_assignment_stratifies_every_label():
    rng = np.random.default_rng(0)
    labels = rng.random((4000, 4)) < (0.6, 0.2, 0.05, 0.02)
    indices = assign_groups_to_splits(rng.integers(0, 2000, 4000).astype(str), labels, FRACTIONS, 0)
    for index, fraction in enumerate(FRACTIONS):
        assert labels[indices == index].sum(axis=0) / labels.sum(axis=0) == pytest.approx(fraction, abs=0.02)


def test_default_split_is_grouped_and_depends_on_seed(ham10000_directory):
    data = split_directory(ham10000_directory)
    summary = json.loads(json.dumps(data.create_summary()))
    assert summary["images"] == pytest.approx({"train": 56, "val": 12, "test": 12}, abs=1)
    assert pd.Series(data.split).groupby(data.loaded.groups).nunique().max() == 1
    assert (summary["grouped_by"], summary["ungrouped"], data.small_classes) == ("lesion and copies", False, ())
    assert (
        get_splits(split_directory(ham10000_directory))
        == get_splits(data)
        != get_splits(split_directory(ham10000_directory, split_seed=1))
    )


@pytest.mark.parametrize(("counts", "small_classes"), [((3, 3), ()), ((2, 2), ("a", "b")), ((5, 1), ("b",))])
def test_tiny_dataset_fills_every_split(tmp_path, counts, small_classes):
    write_images(tmp_path, *(f"{name}/{n}.png" for name, count in zip("ab", counts, strict=True) for n in range(count)))
    data = split_directory(tmp_path)
    assert set(data.split) == {"train", "val", "test"}
    assert all(data.class_counts["train"].values())
    assert data.small_classes == small_classes


def test_too_few_images_raise_or_are_listed_as_problem(tmp_path):
    write_images(tmp_path, "a/1.png", "b/1.png")
    with pytest.raises(LesionkitError, match="2 images in 2 groups"):
        split_directory(tmp_path)
    assert len(split_directory(tmp_path, strict=False).problems) == 1


def test_predefined_split_excludes_leaked_images_and_keeps_test_set(tmp_path):
    rows = ["a,x,P1,train", "b,y,P2,train", "c,x,P3,train", "d,y,P4,train", "copy,x,P8,train"]
    rows += ["e,x,P3,val", "f,y,P5,val", "g,x,P5,test", "h,y,P4,test", "i,x,P6,test"]
    write_images(tmp_path, *(f"{name}.png" for name in "abcdefghi"))
    write_images(tmp_path, "copy.jpg", content="i.png")
    write_lines(tmp_path / "labels.csv", "image,label,patient,split", *rows)
    data = split_directory(tmp_path)
    names = {name: [image[:-4] for image, s in get_splits(data).items() if s == name] for name in set(data.split)}
    assert names == {"train": ["a", "b"], "val": ["e"], "test": ["g", "h", "i"], "left-out": ["c", "copy", "d", "f"]}
    assert data.create_summary()["left_out_for_leaks"] == 4


def test_missing_split_is_held_out_from_training(tmp_path):
    write_images(tmp_path, *(f"train/{name}/{n}.png" for name in "ab" for n in range(7)), "val/a/1.png")
    data = split_directory(tmp_path)
    assert data.create_summary()["images"] == {"train": 12, "val": 1, "test": 2}
    assert get_splits(data)["val/a/1.png"] == "val"
    write_images(tmp_path, "val/c/1.png")
    with pytest.raises(LesionkitError, match="No training image has the class c"):
        split_directory(tmp_path)


@pytest.mark.parametrize(
    "csv_options", [{}, {"sep": ";", "encoding": "utf-8-sig"}, {"sep": "\t", "encoding": "utf-16"}]
)
def test_split_file_round_trips(tmp_path, csv_options):
    stems = ["=1+1", "'=1+1", "-5", "@a", "+b", "007", "1E5", "痣 1", " c", "d,e"]
    write_images(tmp_path / "data", *(f"{stem}.png" for stem in stems))
    labels = pd.DataFrame({"image": [f"{stem}.png" for stem in stems], "label": ["x", "y"] * 5})
    labels.to_csv(tmp_path / "data/labels.csv", index=False)
    first = split_directory(tmp_path / "data", split_seed=3)
    assert len(first.split) == len(stems)
    first.write_csv(tmp_path / "split.csv")
    written = pd.read_csv(tmp_path / "split.csv", dtype=str)
    assert not written["image"].str.match(r"[=+\-@]").any()
    written[::-1].to_csv(tmp_path / "split.csv", index=False, **csv_options)
    assert get_splits(split_directory(tmp_path / "data", split=str(tmp_path))) == get_splits(first)


def test_manual_split_file_is_read_and_validated(ham10000_directory, tmp_path):
    rows = [f"old/isic_{n}.jpg,{'Training' if n < 60 else 'TEST'}" for n in range(40, 70)]
    data = split_directory(
        ham10000_directory, split=str(write_lines(tmp_path / "s.csv", "File name,Split", *rows, "gone,test"))
    )
    assert data.create_summary()["images"] == {"train": 17, "val": 3, "test": 10}
    assert "50 images that the split file lacks" in " ".join(data.notes)
    for lines, message in (
        (["ISIC_1,tset"], "'tset'"),
        (["ISIC_1,test", "ISIC_1,train"], "both"),
        (["other,test"], "'other'.*'ISIC_0'"),
    ):
        with pytest.raises(LesionkitError, match=message):
            split_directory(ham10000_directory, split=str(write_lines(tmp_path / "s.csv", "image,split", *lines)))


def test_folds_test_every_image_once(ham10000_directory):
    folds = [split_directory(ham10000_directory, folds=4, fold=fold) for fold in range(4)]
    assert (sum(data.split == "test" for data in folds) == 1).all()
    for data in folds:
        assert pd.Series(data.split).groupby(data.loaded.groups).nunique().max() == 1
        assert not data.small_classes
    for options in ({"folds": 1}, {"folds": 4, "fold": 4}, {"folds": 4, "protocol": "ham10000-828"}):
        with pytest.raises(LesionkitError, match="--fold"):
            split_directory(ham10000_directory, **options)


def test_ham10000_protocol_tests_on_single_image_lesions(ham10000_directory):
    data = split_directory(ham10000_directory, protocol="ham10000-828")
    tested = [int(image[5:]) for image, name in get_splits(data).items() if name == "test"]
    assert (len(tested), min(tested) >= 40) == (6, True)
    assert "as published" in data.description
    with pytest.raises(LesionkitError, match="is for ISIC 2019"):
        split_directory(ham10000_directory, protocol="isic2019-811")


def test_protocol_preserves_and_reports_data_leakage(tmp_path):
    header = "ID,Left-Fundus,Right-Fundus,Left-Diagnostic Keywords,Right-Diagnostic Keywords"
    rows = [f"{n},{n}_left.png,{n}_right.png,{'cataract' if n else 'drusen'},normal fundus" for n in range(21)]
    write_lines(tmp_path / "data.csv", header, *rows)
    write_images(tmp_path, *(f"{n}_{eye}.png" for n in range(21) for eye in ("left", "right")))
    data = split_directory(tmp_path, protocol="odir-70-30")
    assert (data.loaded.task, data.loaded.dataset.classes) == ("classify", ("N", "C"))
    assert (len(data.split), np.sum(data.split == "test"), data.leaked_count) == (41, 13, 0)
    assert "share a group" in data.notes[0]
