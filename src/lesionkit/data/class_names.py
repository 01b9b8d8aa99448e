"""Class-name normalization, and the aliases that public datasets use for each disease."""

import re
import unicodedata
from collections.abc import Sequence

REST_CLASS = "rest"  # the negative class of `--versus-rest`

# Each disease's full name and its aliases.
_SKIN_ALIASES = {
    "Melanoma": ("mel", "melanoma nos"),
    "Melanocytic nevus": ("nv", "nevus", "naevus", "nevi", "melanocytic nevi"),
    "Basal cell carcinoma": ("bcc",),
    "Actinic keratosis or Bowen's disease": ("akiec",),
    "Actinic keratosis": ("ak", "solar or actinic keratosis"),
    "Benign keratosis": ("bkl", "pigmented benign keratosis", "benign keratosis-like lesions"),
    "Seborrheic keratosis": ("seb", "seborrhoeic keratosis"),
    "Dermatofibroma": ("df",),
    "Vascular lesion": ("vasc", "vascular lesions", "benign soft tissue proliferations - vascular"),
    "Squamous cell carcinoma": ("scc", "squamous cell carcinoma nos"),
}
_FUNDUS_ALIASES = {
    "Normal": ("n",),
    "Diabetic retinopathy": ("d", "diabetes"),
    "Glaucoma": ("g",),
    "Cataract": ("c",),
    "Age-related macular degeneration": ("a", "amd"),
    "Hypertensive retinopathy": ("h", "hypertension"),
    "Pathological myopia": ("m", "myopia"),
    "Other disease": ("o", "other"),
}
# HAM10000's classes are broader than those of some other datasets.
_PARENTS = {"Seborrheic keratosis": "Benign keratosis", "Actinic keratosis": "Actinic keratosis or Bowen's disease"}


def normalize_name(name: str) -> str:
    """Return `name` in NFKC form, case-folded and without surrounding whitespace."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _normalize_alias(name: str) -> str:
    return re.sub(r"[\s_,]+", " ", normalize_name(name))


_FULL_NAMES = {
    modality: {_normalize_alias(name): full for full, aliases in diseases.items() for name in (full, *aliases)}
    for modality, diseases in (("skin", _SKIN_ALIASES), ("fundus", _FUNDUS_ALIASES))
}


def get_full_name(class_name: str, modality: str) -> str:
    """Return the disease's full name, such as 'Melanoma' for the skin class 'mel', or `class_name` if unknown."""
    return _FULL_NAMES.get(modality, {}).get(_normalize_alias(class_name), class_name)


def resolve_class_index(name: str, classes: Sequence[str]) -> int | None:
    """Return the index in `classes` of the user's `name`, which may be an alias in any letter case, or None."""
    if name in classes:
        return classes.index(name)
    indices = (find_class_index(name, tuple(classes), modality) for modality in _FULL_NAMES)
    return next((index for index in indices if index is not None), None)


def find_class_index(name: str, classes: tuple[str, ...], modality: str, allow_parent: bool = False) -> int | None:
    """Return the index in `classes` of `name` or an alias, or None. With `allow_parent`, a superclass also matches."""
    normalized_classes = list(map(normalize_name, classes))
    if normalize_name(name) in normalized_classes:
        return normalized_classes.index(normalize_name(name))
    modality = "fundus" if modality == "fundus" else "skin"  # unlike ODIR's letters, the skin aliases are unambiguous
    diseases = [_normalize_alias(get_full_name(class_name, modality)) for class_name in classes]
    full_name = get_full_name(name, modality)
    candidates = (full_name, _PARENTS.get(full_name, full_name), REST_CLASS) if allow_parent else (full_name,)
    return next((diseases.index(key) for key in map(_normalize_alias, candidates) if key in diseases), None)
