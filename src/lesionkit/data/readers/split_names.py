"""Tokenization of directory, file and column names, and inference of a split from them."""

import re
from functools import lru_cache

from lesionkit.data.class_names import normalize_name

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "训练", "训练集"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "验证", "验证集"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "测试", "测试集"), "test"),
}


@lru_cache(maxsize=4096)
def extract_words(name: str) -> frozenset[str]:
    """Return the lowercase words of `name`: isic, training, ground and truth for 'ISIC-2017_Training_GroundTruth'."""
    return frozenset(re.findall(r"[^\W\d_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


@lru_cache(maxsize=4096)
def infer_split(*names: str) -> str:
    """Return the split of the first of `names` that mentions exactly one, or ""."""
    for name in names:
        if {"off", "site", "test"} <= extract_words(name):  # OIA-ODIR's off-site test set is used for validation
            return "val"
        splits = {SPLIT_WORDS[word] for word in extract_words(name) if word in SPLIT_WORDS}
        if len(splits) == 1:
            return splits.pop()
    return ""
