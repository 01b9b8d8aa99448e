"""Near-duplicate search over perceptual hashes, in linear time.

Two hashes are duplicates if their Hamming distance is small under one of the eight flips and right-angle rotations.
Flipping inverts the signs of the odd frequencies and transposing swaps the two axes, so one hash covers all eight.
Only hashes that agree exactly in a small sample of bits are compared, for many such samples.
An all-zero hash denotes an unreadable file and matches nothing.
"""

from collections.abc import Iterator

import numpy as np

from lesionkit.data.splitting.perceptual_hash import FREQUENCIES, HASH_BYTES

_MAX_DISTANCE = 0.25  # fraction of the bits; unrelated images differ in about half

_BITS = FREQUENCIES**2
_SAMPLE_COUNT = 128
_MAX_CANDIDATES = 8  # per hash, sample and transform: a large cluster is linked through its first members

_vertical, _horizontal = np.divmod(np.arange(_BITS), FREQUENCIES)
_FLIPS = np.array([0 * _vertical, _vertical % 2, _horizontal % 2, (_vertical + _horizontal) % 2], np.uint8)  # [4,bits]
_TRANSPOSED = _horizontal * FREQUENCIES + _vertical


def find_duplicates(hashes: np.ndarray) -> np.ndarray:
    """Return the index pairs [pairs,2] of the duplicates among `hashes` [N,HASH_BYTES], lower index first.

    The pairs connect each cluster of duplicates, but need not include every pair within it.
    """
    rows, first_rows = _find_unique(hashes)
    repeats = np.flatnonzero((first_rows != np.arange(len(first_rows))) & hashes.any(axis=1))
    index = _HashIndex(hashes[rows], hashes[rows])
    links = np.zeros((0, 2), np.intp)
    groups = np.arange(len(rows))
    for transform, queries, candidates in index.generate_candidates():
        is_new = (groups[queries] != groups[candidates]) & (queries > candidates)
        queries, candidates = index.filter_pairs(transform, queries[is_new], candidates[is_new])
        if len(queries):
            _, unique_pairs = np.unique(groups[queries] * len(rows) + groups[candidates], return_index=True)
            links = np.concatenate([links, np.column_stack([candidates, queries])[unique_pairs]])
            groups = label_components(links, len(rows))
    return np.unique(np.concatenate([rows[links], np.column_stack([first_rows[repeats], repeats])]), axis=0)


def match_duplicates(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return a boolean mask [N] of the `hashes` [N,HASH_BYTES] that have a duplicate in `known`."""
    known = np.asarray(known, np.uint8).reshape(-1, HASH_BYTES)
    known = known[_find_unique(known)[0]]
    is_readable = hashes.max(axis=1) > 0
    is_matched = np.isin(_view_as_scalars(hashes), _view_as_scalars(known))
    index = _HashIndex(hashes, known)
    for transform, queries, candidates in index.generate_candidates():
        is_new = is_readable[queries] & ~is_matched[queries]
        is_matched[index.filter_pairs(transform, queries[is_new], candidates[is_new])[0]] = True
    return is_matched


def label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return the connected component [node_count] of each node of the undirected graph with `edges` [E,2]."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.intp)


def _view_as_scalars(hashes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(hashes).view(f"V{HASH_BYTES}").ravel()


def _find_unique(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index of each distinct nonzero hash and, for every hash, the first index that equals it."""
    _, first_rows, inverse = np.unique(_view_as_scalars(hashes), return_index=True, return_inverse=True)
    return np.sort(first_rows[hashes[first_rows].any(axis=1)]), first_rows[inverse]


class _HashIndex:
    """Locality-sensitive hashing by bit sampling. A transform's index is 4 × is_transposed + the flip's index."""

    def __init__(self, queries: np.ndarray, known: np.ndarray) -> None:
        self.query_bits = np.unpackbits(np.ascontiguousarray(queries.T), axis=0)  # [bits,N]
        self.known_bits = np.unpackbits(np.ascontiguousarray(known.T), axis=0)
        transposed = np.packbits(self.query_bits[_TRANSPOSED], axis=0).T
        self.query_words = [np.ascontiguousarray(packed).view(np.uint64) for packed in (queries, transposed)]
        self.known_words = np.ascontiguousarray(known).view(np.uint64)
        self.flip_words = np.packbits(_FLIPS, axis=1).view(np.uint64)

    def generate_candidates(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield a transform, and the query and known indices that agree under it in one sample of bits."""
        width = len(self.known_words).bit_length() + 3  # about one random collision per ten queries
        rng = np.random.RandomState(0)  # unlike Generator's, its stream is the same in every NumPy version
        for _ in range(_SAMPLE_COUNT):
            sample = rng.permutation(_BITS)[:width]
            known_keys = _pack_keys(self.known_bits, sample)
            order = np.argsort(known_keys, kind="stable")
            distinct, first, sizes = np.unique(known_keys[order], return_index=True, return_counts=True)
            starts, counts = np.zeros(1 << width, np.int32), np.zeros(1 << width, np.uint8)
            starts[distinct], counts[distinct] = first, sizes.clip(max=_MAX_CANDIDATES)
            for transposed, bits in enumerate((sample, _TRANSPOSED[sample])):
                unflipped = _pack_keys(self.query_bits, bits)
                for flip, inverted in enumerate(_pack_keys(_FLIPS.T, sample)):
                    keys = unflipped ^ inverted
                    lengths = counts.take(keys)
                    hits = np.flatnonzero(lengths > 0)
                    lengths = lengths[hits].astype(np.intp)
                    offsets = np.repeat(starts[keys[hits]] - (lengths.cumsum() - lengths), lengths)
                    yield 4 * transposed + flip, np.repeat(hits, lengths), order[offsets + np.arange(len(offsets))]

    def filter_pairs(self, transform: int, queries: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the pairs whose Hamming distance under `transform` is at most `_MAX_DISTANCE`."""
        xor = self.query_words[transform // 4].take(queries, axis=0) ^ self.known_words.take(candidates, axis=0)
        xor ^= self.flip_words[transform % 4]
        is_close = np.bitwise_count(xor).sum(axis=1) <= _MAX_DISTANCE * _BITS
        return queries[is_close], candidates[is_close]


def _pack_keys(bits: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Pack the rows `sample` of `bits` [bits,N] into one integer per column."""
    keys = np.zeros(bits.shape[1], np.int32)
    for bit in sample:
        keys <<= 1
        keys |= bits[bit]
    return keys
