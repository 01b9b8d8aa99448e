import gzip
import shutil
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest

from lesionkit.data.class_names import get_full_name
from lesionkit.data.classes import align_classes
from lesionkit.errors import LesionkitError
from tests.data.helpers import (
    get_column,
    get_labels,
    join_notes,
    load_directory,
    split_directory,
    write_images,
    write_lines,
    write_mask_images,
)

HAM10000_HEADER = "lesion_id,image_id,dx,dx_type,age,sex,localization"


def test_class_directories_skip_ignored_and_unreadable_files(tmp_path):
    write_images(tmp_path / "set", "Mel/1.png", "nv/1.png", "nv/2.JPG", "nv/._2.jpg", "nv/2_superpixels.png")
    write_images(tmp_path, "__MACOSX/set/nv/3.png", "set/.ipynb_checkpoints/1.png", "preview.png")
    for name in ("set/.DS_Store", "set/nv/Thumbs.db", "set/nv/empty.jpg"):
        (tmp_path / name).touch()
    loaded = load_directory(tmp_path)
    assert get_labels(loaded.dataset) == {"set/Mel/1.png": "Mel", "set/nv/1.png": "nv", "set/nv/2.JPG": "nv"}
    assert list(loaded.unreadable) == ["set/nv/empty.jpg"]
    assert "set/nv/empty.jpg" in join_notes(loaded)
    assert len(loaded.digests) == len(loaded.perceptual_hashes) == 3


@pytest.mark.parametrize("template", ["{split}/{name}", "{name}/{split}", "all/seg_{split}/seg_{split}/{name}"])
def test_split_directories_define_split(tmp_path, template):
    for split_name in ("Train", "valid", "testing"):
        write_images(tmp_path, *(f"{template.format(split=split_name, name=name)}/1.png" for name in ("mel", "nv")))
    dataset = load_directory(tmp_path).dataset
    assert dataset.classes == ("mel", "nv")
    assert sorted(dataset.rows["split"]) == ["test", "test", "train", "train", "val", "val"]


def test_single_class_loads_but_cannot_be_split(tmp_path):
    write_images(tmp_path, "mel/1.png")
    assert get_labels(load_directory(tmp_path).dataset) == {"mel/1.png": "mel"}
    with pytest.raises(LesionkitError, match="two classes"):
        split_directory(tmp_path)


def test_images_without_labels_raise(tmp_path):
    write_images(tmp_path, "images/1.png", "images/2.png")
    with pytest.raises(LesionkitError, match="no labels"):
        load_directory(tmp_path)


def test_subdirectories_require_group_and_become_patients(tmp_path):
    write_images(tmp_path, "mel/p1/1.png", "mel/p1/2.png", "nv/p1/3.png", "nv/p2/1.png")
    with pytest.raises(LesionkitError, match="--group folder"):
        load_directory(tmp_path)
    assert load_directory(tmp_path, group="folder").groups.tolist() == ["patient p1"] * 3 + ["patient p2"]


def test_left_and_right_eye_files_share_patient(tmp_path):
    write_images(tmp_path, "cataract/10_left.jpg", "normal/10_right.jpg", "normal/11_left.jpg")
    assert load_directory(tmp_path).groups.tolist() == ["patient 10", "patient 10", "patient 11"]


def test_table_adds_metadata_to_class_directories(tmp_path):
    write_images(tmp_path, "mel/a.png", "nv/b.png", "nv/c.png")
    write_lines(tmp_path / "people.csv", "image,Patient ID,Gender", "a,1,F", "b,1,F", "c,2,M")
    dataset = load_directory(tmp_path).dataset
    assert dataset.rows[["patient", "sex"]].to_numpy().tolist() == [["1", "female"], ["1", "female"], ["2", "male"]]
    write_lines(tmp_path / "people.csv", "image,skin type", "a,II", "b,II", "c,IV")
    with pytest.raises(LesionkitError, match="--labels none"):
        load_directory(tmp_path)
    assert load_directory(tmp_path, labels="none").dataset.classes == ("mel", "nv")


def test_same_file_in_two_classes_raises_and_renamed_duplicate_is_conflict(tmp_path):
    write_images(tmp_path, "mel/1.png", "nv/1.png", content="same")
    write_images(tmp_path, "nv/2.png")
    with pytest.raises(LesionkitError, match=r"mel/1\.png \(mel and nv\)"):
        load_directory(tmp_path)
    (tmp_path / "nv/1.png").rename(tmp_path / "nv/3.png")
    loaded = load_directory(tmp_path)
    assert loaded.conflicting_duplicates.tolist() == loaded.duplicates.tolist() == [[0, 2]]
    assert loaded.groups[0] == loaded.groups[2] != loaded.groups[1]


def test_kaggle_ham10000_loads_from_read_only_directory(tmp_path):
    for directory in ("HAM10000_images_part_1", "ham10000_images_part_1"):
        for name in ("ISIC_1", "ISIC_2"):
            write_images(tmp_path, f"{directory}/{name}.jpg", content=name)
    write_lines(
        tmp_path / "HAM10000_metadata.csv",
        HAM10000_HEADER,
        "H1,ISIC_2,nv,histo,80.0,male,ear",
        "H1,ISIC_1,nv,histo,,unknown,",
    )
    write_lines(tmp_path / "hmnist_8_8_L.csv", "pixel0,label", "1,2")
    before = sorted(tmp_path.rglob("*"))
    tmp_path.chmod(0o555)
    loaded = load_directory(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    assert (loaded.dataset.layout, loaded.dataset.notes, set(loaded.groups)) == ("HAM10000", (), {"lesion H1"})
    metadata = loaded.dataset.rows[["image", "age", "sex", "site"]].to_numpy().tolist()
    assert metadata == [["ISIC_1", "", "", ""], ["ISIC_2", "80", "male", "ear"]]


def test_dataverse_ham10000_gives_labels_or_masks(tmp_path):
    write_images(tmp_path, "HAM10000_images_part_1/ISIC_1.jpg", "ISIC2018_Task3_Test_Images/ISIC_2.jpg")
    write_mask_images(tmp_path, "HAM10000_segmentations_lesion_tschandl/ISIC_1_segmentation.png")
    write_lines(
        tmp_path / "HAM10000_metadata", f"{HAM10000_HEADER},dataset", "H1,ISIC_1,nv,histo,80,male,ear,vidir_modern"
    )
    write_lines(
        tmp_path / "ISIC2018_Task3_Test_GroundTruth.tab", HAM10000_HEADER.replace(",", "\t"), "H2\tISIC_2\tmel\thisto"
    )
    dataset = load_directory(tmp_path, task="classify").dataset
    assert (get_labels(dataset), get_column(dataset, "split")["ISIC_2"]) == ({"ISIC_1": "nv", "ISIC_2": "mel"}, "test")
    assert get_column(load_directory(tmp_path, task="segment").dataset, "lesion") == {"ISIC_1": "H1"}


def test_isic_2017_gives_labels_or_masks_with_official_split(tmp_path):
    for name, image, row in (("Training", 1, "0.0,0.0"), ("Validation", 2, "1.0,0.0"), ("Test_v2", 3, "0.0,1.0")):
        write_images(tmp_path / f"ISIC-2017_{name}_Data", f"ISIC_{image}.jpg", f"ISIC_{image}_superpixels.png")
        write_mask_images(tmp_path, f"ISIC-2017_{name}_Part1_GroundTruth/ISIC_{image}_segmentation.png")
        header = "image_id,melanoma,seborrheic_keratosis"
        write_lines(tmp_path / f"ISIC-2017_{name}_Part3_GroundTruth.csv", header, f"ISIC_{image},{row}")
    write_lines(tmp_path / "ISIC-2017_Training_Data/metadata.csv", "image_id,age_approximate,sex", "ISIC_1,55,female")
    with pytest.raises(LesionkitError, match="--task"):
        load_directory(tmp_path)
    labeled, masked = (load_directory(tmp_path, tasks).dataset for tasks in (("classify", "multilabel"), ("segment",)))
    assert list(get_labels(labeled).values()) == ["nevus", "melanoma", "seborrheic_keratosis"]
    assert (masked.classes, masked.mask_values) == (("background", "lesion"), (0, 255))
    for dataset in (labeled, masked):
        assert (dataset.layout, list(dataset.rows["split"])) == ("ISIC 2017", ["train", "val", "test"])
        assert dataset.rows["age"][0] == "55"
    assert list(get_labels(load_directory(tmp_path, versus_rest="MEL").dataset).values()) == [
        "rest",
        "melanoma",
        "rest",
    ]


def test_isic_2018_gives_labels_with_lesions_or_masks(tmp_path):
    write_images(tmp_path, "ISIC2018_Task3_Training_Input/ISIC_1.jpg", "ISIC2018_Task3_Training_Input/ISIC_2.jpg")
    write_images(tmp_path, "ISIC2018_Task1-2_Training_Input/ISIC_3.jpg")
    write_mask_images(tmp_path, "ISIC2018_Task1_Training_GroundTruth/ISIC_3_segmentation.png")
    write_mask_images(tmp_path, "ISIC2018_Task2_Training_GroundTruth_v3/ISIC_3_attribute_globules.png")
    table_path = tmp_path / "ISIC2018_Task3_Training_GroundTruth/ISIC2018_Task3_Training_GroundTruth.csv"
    write_lines(table_path, "image,MEL,NV,BCC,AKIEC,BKL,DF,VASC", "ISIC_1,0,0,1,0,0,0,0", "ISIC_2,1,0,0,0,0,0,0")
    groupings = ("image,lesion_id,diagnosis_confirm_type", "ISIC_1,H1,histopathology", "ISIC_2,H1,consensus")
    write_lines(tmp_path / "ISIC2018_Task3_Training_LesionGroupings.csv", *groupings)
    loaded = load_directory(tmp_path, task="classify")
    assert (loaded.dataset.layout, loaded.dataset.classes) == ("ISIC 2018", ("MEL", "BCC"))
    assert set(loaded.groups) == {"lesion H1"}
    masked = load_directory(tmp_path, task="segment").dataset
    assert (masked.layout, list(masked.rows["image"])) == ("ISIC 2018", ["ISIC_3"])


def test_isic_2019_and_2020_tables_give_labels(tmp_path):
    write_images(tmp_path, "ISIC_1_downsampled.jpg", "ISIC_2.jpg")
    header = "image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK"
    table_path = write_lines(
        tmp_path / "a.csv", header, "ISIC_1_downsampled,0,0,0,0,0,0,0,1,0", "ISIC_2,0,0,0,0,0,0,0,0,1"
    )
    assert get_labels(load_directory(tmp_path).dataset) == {"ISIC_1_downsampled": "SCC"}
    header = "image_name,patient_id,diagnosis,benign_malignant,target"
    write_lines(table_path, header, "ISIC_1_downsampled,P,unknown,benign,0", "ISIC_2,P,melanoma,malignant,1")
    loaded = load_directory(tmp_path)
    assert (loaded.dataset.layout, get_labels(loaded.dataset)["ISIC_2"]) == ("ISIC 2020", "malignant")
    assert set(loaded.groups) == {"patient P"}


def test_isic_archive_uses_most_specific_diagnosis(tmp_path):
    write_images(tmp_path, "ISIC_1.jpg", "ISIC_2.jpg", "ISIC_3.jpg", "ISIC_4.jpg")
    write_lines(
        tmp_path / "metadata.csv",
        "isic_id,attribution,copyright_license,diagnosis_1,diagnosis_2,diagnosis_3,diagnosis_4",
        'ISIC_1,"A, B",CC-0,Malignant,Melanocytic,"Melanoma, NOS",Nodular',
        'ISIC_2,"A, B",CC-0,Benign,Vascular,,',
        'ISIC_3,"A, B",CC-0,Indeterminate,,,',
        'ISIC_4,"A, B",CC-0,,,,',
    )
    assert list(get_labels(load_directory(tmp_path).dataset).values()) == ["Melanoma, NOS", "Vascular", "Indeterminate"]
    assert load_directory(tmp_path, target="diagnosis_1").dataset.classes == ("Benign", "Indeterminate", "Malignant")
    assert load_directory(tmp_path, classes=("Melanoma", " NOS", "vascular")).dataset.classes == (
        "Melanoma, NOS",
        "Vascular",
    )
    write_lines(tmp_path / "metadata.csv", "isic_id,attribution,copyright_license", "ISIC_1,A,CC-0", "ISIC_2,A,CC-BY")
    with pytest.raises(LesionkitError, match="looks like a label"):
        load_directory(tmp_path)


@pytest.mark.parametrize("is_kaggle", [False, True])
def test_odir_labels_each_eye_by_its_own_keywords(tmp_path, is_kaggle):
    header = (
        "ID,Patient Age,Patient Sex,Left-Fundus,Right-Fundus,Left-Diagnostic Keywords,Right-Diagnostic Keywords,N,D"
    )
    rows = [
        '0,69,Female,0_left.jpg,0_right.jpg,"glaucoma,mild nonproliferative retinopathy",lens dust，normal fundus,0,1',
        "1,57,Male,1_left.jpg,1_right.jpg,abnormal pigment，cataract,low image quality,0,0",
    ]
    eyes = [f"{patient}_{eye}.jpg" for patient in (0, 1) for eye in ("left", "right")]
    write_images(tmp_path, *(f"ODIR-5K/Training Images/{eye}" for eye in eyes))
    write_lines(tmp_path / "ODIR-5K/data.csv", header, *rows)
    if is_kaggle:
        write_images(tmp_path, *(f"preprocessed_images/{eye}" for eye in eyes))
        write_lines(tmp_path / "full_df.csv", f"{header},filename", *(f"{rows[int(eye[0])]},{eye}" for eye in eyes))
    loaded = load_directory(tmp_path)
    assert (loaded.task, loaded.dataset.modality) == ("multilabel", "fundus")
    assert get_labels(loaded.dataset) == {"0_left": "D+G", "0_right": "N", "1_left": "C+O"}
    assert loaded.groups.tolist() == ["patient 0", "patient 0", "patient 1"]
    first = load_directory(tmp_path, task="classify", classes=tuple("NDGCAHM")).dataset
    assert get_labels(first) == {"0_left": "G", "0_right": "N"}
    for tasks in (("classify", "multilabel"), ("classify",)):  # as in training, and as `evaluate` reads it
        cataracts = load_directory(tmp_path, tasks, versus_rest="C").dataset
        assert get_labels(cataracts) == {"0_left": "rest", "0_right": "rest", "1_left": "C"}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{n}.jpg", "masks/{n}.png"),
        ("{s}/images/1.jpg", "{s}/masks/1_mask.png"),
        ("images/{s}/1.jpg", "annotations/{s}/1.png"),
        ("{s}_images/1.jpg", "{s}_masks/1.png"),
        ("segmentation/img_{n}.jpg", "segmentation/mask_{n}.png"),
        ("PH2/IMD00{n}/IMD00{n}_Dermoscopic_Image/IMD00{n}.bmp", "PH2/IMD00{n}/IMD00{n}_lesion/IMD00{n}_lesion.bmp"),
    ],
)
def test_images_are_paired_with_masks(tmp_path, image, mask):
    pairs = {
        image.format(n=index, s=split): mask.format(n=index, s=split) for index, split in enumerate(("train", "test"))
    }
    write_images(tmp_path, *pairs)
    write_mask_images(tmp_path, *pairs.values(), "PH2/IMD000/IMD000_roi/IMD000_R1_Label4.bmp")
    rows = load_directory(tmp_path).dataset.rows
    assert dict(zip(rows["path"], rows["mask"], strict=True)) == {
        str(tmp_path / image): str(tmp_path / mask) for image, mask in pairs.items()
    }
    assert set(rows["split"]) == ({"train", "test"} if "{s}" in image else {""})


def test_masks_option_reads_multiclass_masks(tmp_path):
    write_images(tmp_path, "fotos/1.jpg", "fotos/2.jpg")
    write_mask_images(tmp_path, "umrisse/1.png", "umrisse/3.png", values=(128, 255))
    loaded = load_directory(tmp_path, masks="umrisse")
    assert (loaded.dataset.mask_values, len(loaded.dataset.classes)) == ((0, 128, 255), 3)
    assert "1 mask without an image" in join_notes(loaded)
    assert "1 image without a mask" in join_notes(loaded)
    with pytest.raises(LesionkitError, match="model has background, lesion"):
        align_classes(loaded.dataset, ("background", "lesion"))
    write_mask_images(tmp_path, "umrisse/1.png", values=(128,))
    with pytest.raises(LesionkitError, match="masks have the classes background, lesion"):  # ambiguous: which class?
        align_classes(load_directory(tmp_path, masks="umrisse").dataset, loaded.dataset.classes)


def test_unmatched_or_missing_masks_raise(tmp_path):
    write_images(tmp_path, "images/1.jpg")
    write_mask_images(tmp_path, "masks/x.png")
    with pytest.raises(LesionkitError, match=r"'x\.png'.*'1\.jpg'"):
        load_directory(tmp_path)
    shutil.rmtree(tmp_path / "masks")
    with pytest.raises(LesionkitError, match="needs masks"):
        load_directory(tmp_path, task="segment")


def test_idx_files_keep_published_test_split(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (50, 28, 28), np.uint8)
    targets = np.arange(50, dtype=np.uint8) % 2
    for prefix, rows in (("train", slice(40)), ("t10k", slice(40, None))):
        for name, array in (("images-idx3", images[rows]), ("labels-idx1", targets[rows])):
            content = bytes((0, 0, 8, array.ndim)) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            (tmp_path / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    data = split_directory(tmp_path)
    test = data.loaded.dataset.take(data.split == "test")
    assert np.array_equal(test.packed_images[..., 0], images[40:])
    assert np.array_equal(test.labels.argmax(axis=1), targets[40:])
    assert (data.create_summary()["images"], test.modality) == ({"train": 34, "val": 6, "test": 10}, "digits")
    assert "as published" in data.description
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(content)[:-9])
    with pytest.raises(LesionkitError, match="t10k-images"):
        load_directory(tmp_path)


def test_benchmarks_load_by_name(monkeypatch):
    from torchvision import datasets

    images = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)

    def raise_url_error(*_, **__):
        raise URLError("no route")

    channels_first = SimpleNamespace(data=images.transpose(0, 3, 1, 2), labels=np.array([0, 1, 0, 1]))
    monkeypatch.setattr(datasets, "SVHN", lambda *_, **__: channels_first)
    monkeypatch.setattr(datasets, "CIFAR10", lambda *_, **__: SimpleNamespace(data=images, targets=[3, 5, 3, 5]))
    monkeypatch.setattr(datasets, "FashionMNIST", raise_url_error)
    for name, modality, classes in (("svhn", "digits", ("0", "1")), ("CIFAR10", "upright", ("cat", "dog"))):
        dataset = load_directory(name).dataset
        assert (dataset.modality, dataset.classes, dataset.is_benchmark) == (modality, classes, True)
        assert np.array_equal(dataset.packed_images[dataset.rows["split"] == "test"], images)
    with pytest.raises(LesionkitError, match=r"Could not download fashion-mnist.*no route.*network"):
        load_directory("fashion-mnist")


def test_classes_are_matched_by_name(tmp_path):
    write_images(tmp_path, "Melanoma/1.png", "nevus/2.png", "BCC/3.png")
    dataset = load_directory(tmp_path).dataset
    aligned = align_classes(dataset, ("nv", "df", "MEL", "bcc"))
    assert list(get_labels(aligned).values()) == ["bcc", "MEL", "nv"]
    assert list(get_labels(align_classes(dataset, ("mel", "rest"))).values()) == ["rest", "mel", "rest"]
    with pytest.raises(LesionkitError, match="lacks: BCC"):
        align_classes(dataset, ("mel", "nv"))
    with pytest.raises(LesionkitError, match="no class 'melanom'"):
        load_directory(tmp_path, classes=("melanom", "nv"))


def test_full_names_depend_on_modality():
    names = [get_full_name("MEL", "skin"), get_full_name("G", "fundus"), get_full_name("G", "skin")]
    assert names == ["Melanoma", "Glaucoma", "G"]
