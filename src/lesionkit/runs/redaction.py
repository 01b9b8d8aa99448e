"""Removal of patient data from a score that leaves the run directory."""

import re

from lesionkit.tasks.outcomes import AGE_BANDS
from lesionkit.tasks.types import Score

_MIN_GROUP_COUNT = 10

_SITE_WORDS = """
    abdomen abdominal acral ankle ankles anogenital anterior arm arms axilla back breast buttock buttocks calf cheek
    chest chin distal dorsal ear ears elbow extremities extremity eye eyelid eyes face facial feet finger fingers flank
    foot forearm forehead front genital genitalia genitals groin hand hands head hip knee lateral left leg legs limb
    limbs lip lips lower lumbar macula medial mouth mucosa nail nails neck nose od oral os other palm palmar palms
    perianal plantar posterior proximal retina right scalp shin shoulder sole soles temple thigh thorax toe toes torso
    trunk unknown upper ventral wrist and of or the
    头部 面部 头面部 颈部 头颈部 躯干 胸部 腹部 背部 腰部 臀部 上肢 下肢 四肢 手 手部 足 足部 左眼 右眼
"""
_SEX_WORDS = "female male woman women man men intersex diverse other unknown"
_ALLOWED_WORDS = {"site": frozenset(_SITE_WORDS.split()), "sex": frozenset(_SEX_WORDS.split())}


def redact_score(score: Score) -> Score:
    """Return `score` without the subgroups that could identify a patient.

    A subgroup is kept if it has at least 10 groups and its name uses only a fixed vocabulary. Any
    other name is free text from the label table, however many patients share it.
    """
    subgroups = {
        column: [row for row in rows if row["groups"] >= _MIN_GROUP_COUNT and _is_standard_name(column, row["name"])]
        for column, rows in score["subgroups"].items()
    }
    return {**score, "subgroups": {column: rows for column, rows in subgroups.items() if rows}}


def _is_standard_name(column: str, name: str) -> bool:
    if column == "age":
        return name in (*AGE_BANDS, "unknown")
    return _ALLOWED_WORDS.get(column, frozenset()).issuperset(re.split(r"[ /_,&-]+", name))
