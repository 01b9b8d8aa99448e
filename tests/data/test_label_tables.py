import openpyxl
import pytest

from lesionkit.data.dataset import TargetType
from lesionkit.errors import LesionkitError
from lesionkit.utils import limits
from tests.data.helpers import (
    get_column,
    get_labels,
    join_notes,
    load_directory,
    split_directory,
    write_images,
    write_lines,
)

EXPECTED_LABELS = {"a.png": "mel", "b.png": "nv", "c.png": "nv", "d.png": "mel"}


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "皮肤 data"
    write_images(directory, *EXPECTED_LABELS)
    return directory


def load_table(directory, text, **options):
    write_lines(directory / "labels.csv", *text.split("/"))
    return load_directory(directory, **options)


@pytest.mark.parametrize(
    "text",
    [
        "image,label\na,mel\nb,nv\nc,nv\nd,mel",
        "image;label\r\na;mel\r\nb;nv\r\nc;nv\r\nd;mel\r\n",
        "image\tlabel\ra\tmel\rb\tnv\rc\tnv\rd\tmel",
        "\ufeffIMAGE , Label\n A.PNG , mel \nb,nv\nc,nv\nd\xa0,mel",
        "Skin clinic, 2024\nExported by hand\n\nimage,label,notes\na,mel,\n\n,,\nb,nv,\nc,nv,x\nd,mel,\nTotal,4,",
        "sep=;\nimage;label\na;mel\nb;nv\nimage;label\nc;nv\nd;mel",
        ",image,label\n0,a,mel\n1,b,nv\n2,c,nv\n3,d,mel",
        "a.png,mel\nb.png,nv\nc.png,nv\nd.png,mel",
        "Foto,Befund\nC:\\old\\a.png,mel\n/old/b.jpg,nv\n./c.png,nv\nd,mel",
        "image,mel,nv\na,1,0\nb,0,1\nc,0.0,1.0\nd,1,0",
        "image;mel;nv\na;TRUE;FALSE\nb;0,0;1,0\nc;;x\nd;yes;no",
        "image,mel,nv,UNK\na,1,0,0\nb,0,1,0\nc,0,1,0\nd,1,0,0",
        "image,label\na,mel\na,mel\nb,nv\nc,nv\nd,MEL",
        "image,label\na,mel\nb,nv\nb,nv\nc,ｎｖ\nd,mel\nd,mel.",
        "image,mel,nv\na,1.0e+00,0.0e+00\nb,0,１\nc,0,1\nd,1,0",
    ],
)
def test_table_format_variants_give_same_labels(directory, text):
    (directory / "labels.csv").write_bytes(text.encode())
    dataset = load_directory(directory).dataset
    assert (get_labels(dataset), dataset.classes, dataset.target_type) == (
        EXPECTED_LABELS,
        ("mel", "nv"),
        TargetType.SINGLE_LABEL,
    )


@pytest.mark.parametrize(
    ("encoding", "first", "second"),
    [
        ("cp1252", "mélanome", "nævus"),
        ("cp1252", "bösartig", "Nävus"),
        ("cp1252", "lesión", "queratosis sólida"),
        ("gbk", "黑色素瘤", "痣"),
        ("gbk", "恶性", "良性"),
        ("gbk", "痣", "nv"),
        ("gbk", "黑色素瘤", "瞼裂斑"),
        ("utf-16", "黑色素瘤", "nævus"),
        ("utf-8", "黑色素瘤", "痣"),
        ("utf-8", "mélanome", "nævus"),
    ],
)
def test_excel_text_encodings_are_decoded(directory, encoding, first, second):
    write_lines(directory / "labels.csv", "image,label", f"a,{first}", f"b,{second}", f"c,{second}", encoding=encoding)
    assert get_labels(load_directory(directory).dataset) == {"a.png": first, "b.png": second, "c.png": second}


def test_workbook_with_cover_sheet_and_numeric_cells_is_read(tmp_path):
    write_images(tmp_path, "007.png", "12.png")
    book = openpyxl.Workbook()
    book.active.append(["About", "this study"])
    sheet = book.create_sheet("data")
    for row in (["Study"], [], ["id", "grade", "Age"], [7, 10, 61.0], [12, 2, None]):
        sheet.append(row)
    book.save(tmp_path / "study.xlsx")
    (tmp_path / "~$study.xlsx").write_bytes(b"lock")
    dataset = load_directory(tmp_path / "study.xlsx").dataset
    assert (get_labels(dataset), dataset.classes) == ({"007.png": "10", "12.png": "2"}, ("2", "10"))
    assert get_column(dataset, "age") == {"007.png": "61", "12.png": ""}


def test_merged_patient_cell_applies_to_each_row(directory):
    book = openpyxl.Workbook()
    for row in (
        [],
        ["", "patient", "image", "label"],
        *(["", name, name, label] for name, label in EXPECTED_LABELS.items()),
    ):
        book.active.append([cell or None for cell in row])
    book.active.merge_cells("B3:B5")
    book.save(directory / "labels.xlsx")
    assert list(load_directory(directory).dataset.rows["patient"]) == ["a.png", "a.png", "a.png", "d.png"]


def test_ids_and_classes_are_read_as_strings(tmp_path):
    write_images(tmp_path, "007.png", "7.png", "08.png", "1.2.3.png")
    loaded = load_table(tmp_path, "image,label/007,NA/7,None/08,NA/8,None/1.2.3,None")
    assert get_labels(loaded.dataset) == {"007.png": "NA", "7.png": "None", "08.png": "NA", "1.2.3.png": "None"}


@pytest.mark.parametrize(
    ("text", "candidates"),
    [
        ("image,diagnosis,biopsied/a,mel,1/b,nv,0/c,nv,1/d,mel,1", "diagnosis, biopsied"),
        ("image,clinical,histology/a,mel,nv/b,nv,nv/c,nv,mel/d,mel,mel", "clinical, histology"),
        ("image,mel,nv,itchy/a,1,0,1/b,0,1,0/c,0,1,1/d,1,0,0", "mel, nv, itchy"),
        ("image,melanoma,biopsied/a,1,1/b,0,0/c,0,1/d,1,0", "melanoma, biopsied"),
    ],
)
def test_several_label_candidates_require_target(directory, text, candidates):
    with pytest.raises(LesionkitError, match=f"{candidates}.*--target"):
        load_table(directory, text)


def test_procedure_column_is_not_used_as_label(directory):
    with pytest.raises(LesionkitError, match="--target"):
        load_table(directory, "image,notes,biopsied/a,mel,1/b,nv,0/c,nv,1/d,mel,1")


def test_target_selects_label_columns(directory):
    text = "image,Finding,mel,nv,biopsied/a,mel,1,0,1/b,nv,0,1,0/c,nv,0,1,1/d,mel,1,0,1"
    assert get_labels(load_table(directory, text, target="finding").dataset) == EXPECTED_LABELS
    assert get_labels(load_directory(directory, target="mel,nv").dataset) == EXPECTED_LABELS
    assert get_labels(load_directory(directory, target="biopsied").dataset)["b.png"] == "not biopsied"
    with pytest.raises(LesionkitError, match=r"no column 'dx'.*Finding"):
        load_directory(directory, target="dx")


@pytest.mark.parametrize("header", ["MRN", "case no", "Fallnummer"])
def test_repeated_ids_require_group(tmp_path, header):
    write_images(tmp_path, *(f"{name}.png" for name in "abcde"))
    with pytest.raises(LesionkitError, match=f'--group "{header}".*--group none'):
        load_table(tmp_path, f"image,label,{header}/a,mel,4711.0/b,nv,4711.0/c,nv,4712.0/d,mel,4713/e,nv,4713")
    for group, expected in ((header.lower(), (3, False)), ("none", (5, True))):
        data = split_directory(tmp_path, strict=False, group=group)
        assert (len(set(data.loaded.groups)), data.create_summary()["ungrouped"]) == expected


def test_blank_ids_form_no_group(directory):
    loaded = load_table(directory, "image,label,patient_id,lesion_id/a,mel,,/b,nv,,/c,nv,N-1,NA/d,mel,n-2,NA")
    assert len(set(loaded.groups)) == 4


def test_row_with_two_labels_selects_multilabel(directory):
    dataset = load_table(directory, "image,DR,AMD/a,1,1/b,0,1/c,1,0/d,0,0").dataset
    assert (dataset.target_type, dataset.labels.tolist()) == (TargetType.MULTI_LABEL, [[1, 1], [0, 1], [1, 0], [0, 0]])
    with pytest.raises(LesionkitError, match=r"several labels: a\.png"):
        load_directory(directory, task="classify")
    dataset = load_table(directory, "image,labels/a,DR|AMD/b,AMD/c,DR/d,DR").dataset
    assert (dataset.target_type, get_labels(dataset)["a.png"]) == (TargetType.MULTI_LABEL, "AMD+DR")


def test_all_zero_rows_require_task(directory):
    with pytest.raises(LesionkitError, match=r"--task classify.*--task multilabel"):
        load_table(directory, "image,DR,AMD/a,1,0/b,0,1/c,0,0/d,,")
    assert get_labels(load_directory(directory, task="classify").dataset) == {
        "a.png": "DR",
        "b.png": "AMD",
        "c.png": "none",
    }
    assert get_labels(load_directory(directory, task="multilabel").dataset) == {
        "a.png": "DR",
        "b.png": "AMD",
        "c.png": "",
    }


def test_unmatched_rows_and_images_are_counted_in_notes(directory):
    loaded = load_table(directory, "image,label/a,mel/b,nv/c,#REF!/x,nv/y,nv")
    assert len(loaded.dataset) == 2
    for count in ("2 rows without an image", "1 image without a row", "1 image whose row gives no class"):
        assert count in join_notes(loaded)


def test_no_match_error_shows_id_and_file_name(directory):
    with pytest.raises(LesionkitError, match=r"'IMG_1'.*'a\.png'"):
        load_table(directory, "image,label/IMG_1,mel/IMG_2,nv")


def test_conflicting_labels_raise_or_are_excluded(directory):
    with pytest.raises(LesionkitError, match=r"a\.png \(mel and nv\)"):
        load_table(directory, "image,label/a,mel/b,nv/a.png,nv")
    dataset = load_directory(directory, strict=False).dataset
    assert (list(dataset.label_conflicts), get_labels(dataset)) == (["a.png"], {"b.png": "nv"})


def test_same_file_name_is_resolved_by_directory_or_raises(tmp_path):
    write_images(tmp_path, "x/1.png", "y/1.png", "y/2.png")
    write_lines(tmp_path / "labels.csv", "image,label", "x/1.png,mel", "y\\1,nv", "x/2.png,mel")
    assert get_labels(load_directory(tmp_path).dataset) == {"x/1.png": "mel", "y/1.png": "nv"}
    with pytest.raises(LesionkitError, match="which differ"):
        load_table(tmp_path, "image,label/1,mel/2,nv")
    loaded = load_table(tmp_path, "image,label,patient/1,mel,y/1,nv,x")
    assert get_labels(loaded.dataset) == {"x/1.png": "nv", "y/1.png": "mel"}


def test_table_outside_image_directory_is_read(directory, tmp_path):
    labels = write_lines(tmp_path / "elsewhere/sheet.txt", "image,label", *map(",".join, EXPECTED_LABELS.items()))
    assert get_labels(load_directory(labels, images=str(directory)).dataset) == EXPECTED_LABELS
    assert get_labels(load_directory(directory, labels=str(labels)).dataset) == EXPECTED_LABELS
    with pytest.raises(LesionkitError, match="--images"):
        load_directory(labels)
    for prefix in (directory, f"../{directory.name}"):
        write_lines(labels, "path,label", *(f"{prefix}/{image},{label}" for image, label in EXPECTED_LABELS.items()))
        assert get_labels(load_directory(labels).dataset) == EXPECTED_LABELS


def test_per_split_tables_are_merged_and_extra_table_raises(directory):
    write_lines(directory / "train.csv", "image,label", "a,mel", "b,nv", "c,nv")
    write_lines(directory / "test.csv", "image,label", "c,nv", "d,mel")
    assert list(load_directory(directory).dataset.rows["split"]) == ["train", "train", "test", "test"]
    write_lines(directory / "old.csv", "image,label", "a,nv")
    with pytest.raises(LesionkitError, match="--labels"):
        load_directory(directory)


def test_predictions_and_run_files_are_not_label_tables(directory):
    write_lines(directory / "p.csv", "image,prediction,mel,nv", "a.png,nv,0,1", "b.png,nv,0,1")
    write_lines(directory / "runs/a/run.json", "{}")
    write_lines(directory / "runs/a/split.csv", "image,group,split", "a.png,x,test", "b.png,x,train")
    dataset = load_table(directory, "image,label/a,mel/b,nv/c,nv/d,mel").dataset
    assert (get_labels(dataset), set(dataset.rows["split"])) == (EXPECTED_LABELS, {""})


@pytest.mark.parametrize(("limit", "value"), [("MAX_TABLE_BYTES", 10), ("MAX_TABLE_ROWS", 3), ("MAX_CLASSES", 1)])
def test_exceeded_table_limit_raises(directory, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(LesionkitError, match=rf"limit (of|is) {value}\b"):
        load_table(directory, "image,label/a,mel/b,nv/c,nv/d,mel")


def test_corrupt_workbook_error_names_file(directory):
    (directory / "labels.xlsx").write_bytes(b"PK\x03\x04 truncated")
    with pytest.raises(LesionkitError, match=r"labels\.xlsx"):
        load_directory(directory)


def test_unclosed_quote_raises(directory):
    with pytest.raises(LesionkitError, match="quot"):
        load_table(directory, 'image,label,notes/a,mel,/b,nv,"big/c,nv,/d,mel,')


def test_row_with_extra_cell_raises(directory):
    with pytest.raises(LesionkitError, match="more cells"):
        load_table(directory, "image,site,label/a,arm,mel/b,arm, left,nv/c,leg,nv/d,leg,mel")
