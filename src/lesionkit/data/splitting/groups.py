"""Groups of images that must stay in one split: the connected components of patient, lesion and duplicate links."""

import numpy as np
import pandas as pd

from lesionkit.data.class_names import normalize_name
from lesionkit.data.splitting.duplicates import label_components


def assign_groups(rows: pd.DataFrame, duplicates: np.ndarray) -> np.ndarray:
    """Return the group of each row, named after its first patient, else lesion, else image. `duplicates` is [E,2]."""
    ids = {column: rows[column].tolist() for column in ("patient", "lesion", "image")}
    # Clinics often number each patient's lesions from 1. Such a number must not link two patients.
    pairs = zip(ids["patient"], ids["lesion"], strict=True)
    lesions = ["" if patient and lesion.isdecimal() and len(lesion) < 3 else lesion for patient, lesion in pairs]
    links = np.concatenate([duplicates.reshape(-1, 2), _link_equal_ids(ids["patient"]), _link_equal_ids(lesions)])
    components = label_components(links, len(rows)).tolist()
    names: dict[int, str] = {}
    for column, values in ids.items():
        for value, component in sorted(zip(values, components, strict=True)):
            if value and component not in names:
                names[component] = f"{column} {value}"
    return np.array([names[component] for component in components], dtype=str)


def _link_equal_ids(ids: list[str]) -> np.ndarray:
    """Return links [E,2] from each row to the first row with the same non-empty id."""
    first: dict[str, int] = {}
    links = [(first.setdefault(normalize_name(id_).lstrip("0"), row), row) for row, id_ in enumerate(ids) if id_]
    return np.array(links, dtype=np.int64).reshape(-1, 2)
