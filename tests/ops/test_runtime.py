import multiprocessing
import runpy
import sys
import tempfile
import threading

import numpy as np
import pytest
import torch

from lesionkit.ops._runtime import jit, threads
from lesionkit.ops._runtime.vectors import exp, load, load_masked, reduce_max, reduce_sum, store_masked, transpose


@jit.compile_kernel
def compute_exponentials(values, out, count):
    for offset in range(0, count + 32, 16):
        store_masked(out, offset, exp(load_masked(values, offset, count - offset)), count - offset)


@jit.compile_kernel
def transpose_and_reduce(tile):
    transpose(tile, 0)
    return reduce_sum(load(tile, 16)), reduce_max(load(tile, 16))


def test_exp_is_accurate_and_masked_store_skips_tail():
    values = np.concatenate([np.linspace(-87, 88, 10_000), [-88, -1e30, -np.inf, np.nan, 1]]).astype(np.float32)
    out = np.full_like(values, 7)
    compute_exponentials(values, out, len(values) - 1)
    np.testing.assert_allclose(out[:-5], np.exp(values[:-5].astype(float)), rtol=3e-7)
    np.testing.assert_array_equal(out[-5:], [0, 0, 0, np.nan, 7])


def test_transpose_and_reductions_match_numpy():
    original = np.random.default_rng(0).permutation(256).astype(np.float32).reshape(16, 16)
    tile = original.copy()
    assert transpose_and_reduce(tile) == (original[:, 1].sum(), original[:, 1].max())
    np.testing.assert_array_equal(tile, original.T)


def assert_runs_concurrently_and_propagates_errors():
    barrier, partitions = threading.Barrier(3, timeout=30), []

    def record_partition(thread, start, stop):
        barrier.wait()
        partitions.append((thread, start, stop))

    threads.run_parallel(record_partition, 10, threads.get_thread_count(10))
    assert sorted(partitions) == [(0, 0, 3), (1, 3, 6), (2, 6, 10)]
    assert torch.get_num_threads() == 3
    with pytest.raises(ZeroDivisionError):
        threads.run_parallel(lambda thread, start, stop: 1 / (thread - 2), 3, 3)


def test_run_parallel_runs_concurrently_and_propagates_errors(three_threads):
    assert_runs_concurrently_and_propagates_errors()


def test_thread_count_is_limited_by_items_and_work(three_threads):
    assert [
        threads.get_thread_count(2),
        threads.get_thread_count(100, mac_count=10),
        threads.get_thread_count(100, mac_count=1e9),
    ] == [2, 1, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_run_parallel_works_on_python_threads_after_fork(three_threads):
    assert_runs_concurrently_and_propagates_errors()
    child = multiprocessing.get_context("fork").Process(
        target=assert_runs_concurrently_and_propagates_errors, daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("dependency", ["operator/cpu/layout.py", "operator/reference.py"])
def test_disk_cache_is_used_until_dependency_changes(dependency, tmp_path):
    kernel_path = tmp_path / "operator/cpu/kernels.py"
    kernel_path.parent.mkdir(parents=True)
    kernel_path.write_text("@compile_kernel\ndef get_constant():\n    return VALUE\n")

    def call_after_reload(value):
        (tmp_path / dependency).write_text(f"VALUE = {value}")
        namespace = {"VALUE": value, "compile_kernel": runpy.run_path(jit.__file__)["compile_kernel"]}
        kernel = runpy.run_path(kernel_path, namespace, __name__)["get_constant"]
        return kernel(), len(kernel.stats.cache_hits)

    assert [call_after_reload(1), call_after_reload(1), call_after_reload(2)] == [(1, 0), (1, 1), (2, 0)]


def test_kernel_runs_without_writable_cache_directory(monkeypatch):
    def deny_access(*arguments, **keywords):
        raise PermissionError

    monkeypatch.setattr(tempfile, "TemporaryFile", deny_access)  # Numba's probe for write access
    double = jit.compile_kernel(lambda number: 2 * number)
    assert (double(4), double.stats.cache_path) == (8, None)
