from functools import cache
from unittest.mock import patch

import pytest
import torch

from lesionkit.ops._runtime import dispatch
from lesionkit.ops._runtime.triton_operator import TRITON_OPERATORS
from tests.ops.gpu.devices import DEVICE, IS_INTERPRETED


@pytest.fixture(scope="module", autouse=True)
def triton(tmp_path_factory):
    """The `triton` module, with an empty cache directory. Without Triton, the tests are skipped."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield pytest.importorskip("triton")


@pytest.fixture
def launches(triton, monkeypatch, request):
    """The names of the kernels that the test launches. Operators on `DEVICE` dispatch to the Triton kernels."""
    names, create_launcher = [], triton.runtime.KernelInterface.__getitem__

    def record_launch(kernel, grid):
        names.append(kernel.fn.__name__)
        return create_launcher(kernel, grid)

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", record_launch)
    monkeypatch.setattr(dispatch, "TRITON_DEVICE_TYPE", DEVICE)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for operator in TRITON_OPERATORS.values():
        monkeypatch.setattr(operator, "has_failed", False)
    if IS_INTERPRETED:
        request.getfixturevalue("interpreter")
    return names


@pytest.fixture
def interpreter(triton, monkeypatch):
    """Triton's interpreter, for the duration of one test.

    `TRITON_INTERPRET` applies to the whole process from the import of Triton on, and would exclude the compilation
    tests. So this fixture redirects the launches and calls of ordinary JIT functions instead.
    """
    from triton.runtime import interpreter

    get_interpreted, patched_modules = cache(interpreter.InterpretedFunction), set()
    binary_op = interpreter.InterpreterBuilder.binary_op

    def launch_kernel(kernel, *arguments, **keywords):
        patched_modules.clear()
        return get_interpreted(kernel.fn).run(*arguments, **keywords)

    def call_helper(helper, *arguments, **keywords):
        """Skip the interpreter's patching of `triton.language`, most of its run time, after a module's first call."""
        function, is_patched = get_interpreted(helper.fn), helper.fn.__module__ in patched_modules
        patched_modules.add(helper.fn.__module__)
        return (function.rewrite() if is_patched else function)(*arguments, **keywords)

    def fix_comparison_dtype(*arguments):
        """Triton 3.9's interpreter gives a comparison its operands' dtype, and then rejects it as a broadcast mask."""
        result = binary_op(*arguments)
        return interpreter.TensorHandle(result.data, triton.language.int1) if result.data.dtype == bool else result

    monkeypatch.setattr(triton.JITFunction, "run", launch_kernel)
    monkeypatch.setattr(triton.JITFunction, "__call__", call_helper)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", fix_comparison_dtype)
    # Outside debug mode the interpreter computes an overflow check for each integer operation, and ignores the result.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    with patch.dict(vars(triton.language.core)):  # the interpreter leaves it patched, which would break the compiler
        yield
