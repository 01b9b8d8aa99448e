import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lesionkit.api.study import create_row_configs
from lesionkit.config.options import SplitOptions
from lesionkit.data.splitting.protocols import PROTOCOLS
from lesionkit.errors import LesionkitError
from lesionkit.models.configuration import resolve_model_options
from lesionkit.models.registry import create_model, get_model_spec
from lesionkit.models.size import count_parameters
from lesionkit.studies.declaration import list_studies, read_study
from lesionkit.studies.results import Cell, ResultRow, StudyTable
from lesionkit.studies.writers import format_latex, format_markdown, write_tables

VALID_STUDY = 'title = "t"\nmeasures = ["accuracy"]\n[[row]]\nname = "a"\nmodel = "invcnet"\n'
MARKUP_TEXT = st.text("ab \\`*_[]()<>|&~$#%{}^!=;\n", min_size=1).filter(str.strip)


def create_table(name):
    row = ResultRow(name, "rerun", {"accuracy": Cell(95.65, 80.123, 1.5, 77, 83)}, "invcnet", 32, ["one", "two"])
    return StudyTable("Title", ["A condition."], ["accuracy"], True, [row])


@pytest.mark.parametrize("name", list_studies())
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_builtin_study_has_distinct_valid_rows_and_a_matching_protocol(name, recipe):
    study = read_study(name)
    configs = create_row_configs(study, recipe, {}, study.steps)
    assert len({repr(config) for config in configs.values()}) == sum(bool(row.model) for row in study.rows)
    protocol = SplitOptions.from_keywords(study.train).protocol
    assert (study.source and study.layouts) or not any(row.published for row in study.rows)
    assert protocol is None or tuple(study.layouts) == PROTOCOLS[protocol].layouts


def test_small_mcpunet_study_compares_models_of_equal_size_and_recipe():
    study = read_study("mcpunet-small-isic2017")
    recipes, sizes = [], []
    for row, config in zip(study.rows, create_row_configs(study, "default", {}, study.steps).values(), strict=True):
        recipes.append(resolve_model_options(get_model_spec(row.model), "default", config.options | {"epochs": 1})[1])
        sizes.append(count_parameters(create_model(row.model, 2, **row.set)))
    assert recipes[0] == recipes[1] and sizes[0] == pytest.approx(sizes[1], rel=0.01)


def test_read_study_lists_the_builtin_studies_for_an_unknown_name():
    with pytest.raises(LesionkitError, match=r"abinn-.*em-capsnet-.*invcnet-.*mcpunet-.*sk-capsnet-"):
        read_study("table-1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_STUDY + "modle = 1", "row 1 modle"),
        (VALID_STUDY + "published = { f1 = 0.5 }", "`measures` lacks"),
        (VALID_STUDY + "published = { accuracy = 95.0 }", "percent = true"),
        (VALID_STUDY + '[[row]]\nname = "A"', "must differ"),
        ('compare = "b"\n' + VALID_STUDY, "`compare` must name a row"),
        (VALID_STUDY.replace("accuracy", "acuracy"), "measures 1: must be one of .*jaccard.*got 'acuracy'"),
        ('train = { teacher = "a" }\n' + VALID_STUDY, r"no key teacher.*--teacher"),
        (VALID_STUDY + '[[row]]\nname = "b"\nset = { grid = 3 }', "`set` but no `model`"),
        (VALID_STUDY + "name =", "as TOML"),
    ],
)
def test_read_study_names_the_error_in_an_invalid_file(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(LesionkitError, match=message):
        read_study(tmp_path / "s.toml")


def test_read_study_accepts_a_byte_order_mark_and_crlf(tmp_path):
    (tmp_path / "s.toml").write_text(VALID_STUDY.replace('"a"', '"naïve"'), encoding="utf-8-sig", newline="\r\n")
    assert read_study(tmp_path / "s.toml").rows[0].name == "naïve"


def test_shared_option_applies_to_models_that_have_it_unless_the_row_sets_it():
    configs = create_row_configs(
        read_study("invcnet-ham10000"), "default", {"attention": "se", "pretrained": "false"}, 5
    )
    assert [configs[row].options.get("attention") for row in ("invcnet", "capsnet", "resnet-50")] == [
        "se",
        "none",
        None,
    ]
    assert configs["resnet-50"].options["pretrained"] is False
    with pytest.raises(LesionkitError, match="conv_size"):
        create_row_configs(read_study("invcnet-conv-size"), "default", {"conv_size": 3}, 5)


@given(MARKUP_TEXT)
def test_format_markdown_escapes_row_names(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(format_markdown(create_table(name)))
    cells = [tokens[index + 1].children for index, token in enumerate(tokens) if token.type == "td_open"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    texts = ["".join(part.content for part in cell) for cell in cells]
    assert texts == [" ".join(name.split()), "rerun: 2 seeds, 32 px", "95.65", "80.12 ± 1.50 (77.00 to 83.00)"]


@given(MARKUP_TEXT)
def test_format_latex_escapes_row_names(name):
    lines = format_latex(create_table(name)).splitlines()
    cell, *rest = lines[lines.index(r"\midrule") + 1].split(" & ")
    assert rest == ["rerun: 2 seeds, 32 px", "95.65", r"80.12 $\pm$ 1.50 (77.00 to 83.00) \\"]
    assert set(re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[][*]\}", "", cell)) <= set("ab ()!=;")


def test_write_tables_escapes_formulas_in_the_csv(tmp_path):
    write_tables(create_table("=1+1"), tmp_path)
    (row,) = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert (row["row"], row["accuracy_published"], row["accuracy_mean"]) == ("'=1+1", "95.65", "80.123")
