"""`finalize_run` turns a module into a finished run without a trainer."""

import torch

import lesionkit
from lesionkit.config.run_config import RunConfig
from lesionkit.models.serialization import load_run_model
from lesionkit.runs.directory import RunDirectory
from lesionkit.workflows.finalization import finalize_run, initialize_run
from lesionkit.workflows.resolution import resolve_run
from tests.tiny import TINY


def test_finalizing_loaded_weights_reproduces_policy_and_scores_of_their_run(trained_run, class_dataset, tmp_path):
    resolved = resolve_run(RunConfig(str(class_dataset), **TINY), torch.device("cpu"))
    run, manifest = RunDirectory(tmp_path), resolved.create_manifest(tmp_path)
    initialize_run(resolved, run, manifest)
    finalize_run(load_run_model(trained_run)[0], resolved, run, manifest)

    assert (run.record().training.steps, run.history()) == (0, [])
    assert run.read_weights() == trained_run.read_weights()
    torch.testing.assert_close(run.record().rule.shift, trained_run.record().rule.shift, atol=1e-3, rtol=0)
    assert lesionkit.evaluate(run)["score"]["confusion"] == trained_run.metrics()["test"]["confusion"]
    assert "Confusion matrix" in (tmp_path / "report.html").read_text()
