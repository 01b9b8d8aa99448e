"""Stratified assignment of whole groups to splits, so that each split gets its fraction of every class."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np


def _hash_id(name: str, seed: int) -> bytes:
    """Return a pseudorandom sort key that depends only on `name` and `seed`."""
    return hashlib.blake2b(f"{seed} {name}".encode(errors="replace"), digest_size=8).digest()


def assign_groups_to_splits(
    groups: np.ndarray, labels: np.ndarray, fractions: Sequence[float], seed: int
) -> np.ndarray:
    """Return the split of each image [N] as an index into `fractions`, for `groups` [N] and boolean `labels` [N,C].

    Groups are assigned rarest class first and large before small, each to the split with the largest deficit in the
    group's rarest class, as in the Sainte-Laguë method. A class with few groups goes to split 0 first, and then to as
    many other splits as possible.
    """
    names = groups.tolist()
    group_counts = _count_classes(names, labels)
    sizes = Counter(names)
    remaining = Counter(label for counts in group_counts.values() for label in counts)  # unassigned groups per class
    rarity = {label: (count, label) for label, count in remaining.items()}
    rarest = {name: min(counts, key=rarity.__getitem__) for name, counts in group_counts.items()}
    assigned: list[Counter[int]] = [Counter() for _ in fractions]
    totals = [0] * len(fractions)
    splits = range(len(fractions))
    split_by_group = {}
    for name in sorted(sizes, key=lambda name: (rarity[rarest[name]], -sizes[name].bit_length(), _hash_id(name, seed))):
        counts, label = group_counts[name], rarest[name]
        empty = [split for split in splits if not assigned[split][label]]
        if any(remaining[other] == 1 and not assigned[0][other] for other in counts):
            choices: Sequence[int] = (0,)
        else:
            choices = empty if len(empty) >= remaining[label] else splits
        _, _, split = min(
            ((assigned[split][label] + counts[label] / 2) / fractions[split], totals[split] / fractions[split], split)
            for split in choices
        )
        split_by_group[name] = split
        totals[split] += sizes[name]
        for other, count in counts.items():
            assigned[split][other] += count
            remaining[other] -= 1
    return np.array([split_by_group[name] for name in names], dtype=np.int64)


def _count_classes(names: list[str], labels: np.ndarray) -> dict[str, dict[int, int]]:
    """Return the number of images by group and class. Images without a label count as class -1."""
    group_counts: dict[str, dict[int, int]] = {name: {} for name in names}
    pairs = np.argwhere(labels).tolist() + [[row, -1] for row in np.flatnonzero(~labels.any(axis=1)).tolist()]
    for row, label in pairs:
        counts = group_counts[names[row]]
        counts[label] = counts.get(label, 0) + 1
    return group_counts


def sample_images(names: list[str], classes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the indices of exactly `count` images, stratified by `classes` [N] and ignoring groups."""
    order = np.array(sorted(range(len(names)), key=lambda row: _hash_id(names[row], seed)), dtype=np.int64)
    members = [order[classes[order] == label] for label in np.unique(classes)]
    quotas, remainders = np.divmod([len(rows) * count for rows in members], len(names))
    quotas[np.argsort(-remainders, kind="stable")[: count - quotas.sum()]] += 1
    return np.concatenate([rows[:quota] for rows, quota in zip(members, quotas, strict=True)])
