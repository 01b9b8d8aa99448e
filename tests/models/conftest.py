import os
import runpy

import pytest
from huggingface_hub import constants


@pytest.fixture
def hub_environment(monkeypatch, tmp_path):
    """A function that configures huggingface_hub from the given environment variables alone, with an empty cache."""

    def set_variables(**variables):
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGINGFACE_")) or name == "TRANSFORMERS_OFFLINE":
                monkeypatch.delenv(name)
        for name, value in {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1", **variables}.items():
            monkeypatch.setenv(name, value)
        # The library reads the environment once, when it imports this module.
        for name, value in runpy.run_path(constants.__file__).items():
            if name.isupper() and isinstance(value, str | int | None):
                monkeypatch.setattr(constants, name, value)

    return set_variables
