"""From any model to a finished run, without a trainer: fit the policy, score the test split once, write the results."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from lesionkit.data.dataset import PIXELS
from lesionkit.inference.loop import Backend, get_inference_batch_size, run_inference
from lesionkit.inference.ood import OODDetector, compute_image_statistics, describe_flag_rate, fit_ood_detector
from lesionkit.inference.pipeline import LogitModel, Pipeline, TestTimeAugmentation, create_torch_backend
from lesionkit.inference.predictor import Predictor, PreparedImage
from lesionkit.models.serialization import copy_weights, pack_weights, unpack_weights
from lesionkit.models.size import count_macs, count_parameters
from lesionkit.models.spec import convert_pixels
from lesionkit.reporting.run_report import render_run_report
from lesionkit.runs import directory
from lesionkit.runs.directory import RunDirectory
from lesionkit.runs.manifest import RunManifest, TrainingStatistics
from lesionkit.tasks.outcomes import write_outcomes
from lesionkit.tasks.types import DecisionPolicy, Prediction
from lesionkit.training.checkpoint import TrainingState
from lesionkit.training.schedule import Schedule
from lesionkit.utils.progress import track_progress
from lesionkit.workflows.lineage import list_source_runs
from lesionkit.workflows.reporting import read_fold, render_examples
from lesionkit.workflows.resolution import ResolvedRun

_MAX_REFERENCE_IMAGES = 3000  # of a split
_CPU = torch.device("cpu")


def initialize_run(resolved: ResolvedRun, run: RunDirectory, manifest: RunManifest) -> None:
    """Write the files of `run` that do not depend on the weights: the manifest, the split and the reference arrays."""
    run.write_json(directory.MANIFEST_FILE, manifest.to_json())
    resolved.data.write_csv(run.path / directory.SPLIT_FILE)
    training_indices = _subsample_indices(resolved.get_indices("train"))
    validation_statistics = _compute_statistics(resolved, _sample_validation_groups(resolved))
    reference = fit_ood_detector(_compute_statistics(resolved, training_indices), validation_statistics).to_reference()
    reference |= resolved.task.compute_reference([resolved.targets[index] for index in training_indices])
    inherited = [source.read_reference() for source in list_source_runs(resolved.config)]
    for split in ("train", "val"):
        hashes = resolved.data.loaded.perceptual_hashes[resolved.get_indices(split)]
        reference[split] = np.unique(np.concatenate([hashes, *(source[split] for source in inherited)]), axis=0)
    run.write_reference(reference)


def finalize_run(
    model: nn.Module,
    resolved: ResolvedRun,
    run: RunDirectory,
    manifest: RunManifest,
    state: TrainingState | None = None,
) -> None:
    """Calibrate, test and store `model` in `run`, which `initialize_run` has prepared with `manifest`.

    `state` describes the training for the report. It is None for a model that was not trained here.
    """
    task, device, recipe, state = resolved.task, resolved.device, resolved.recipe, state or TrainingState(Schedule())
    weights, reference = pack_weights(copy_weights(model), recipe.compact), run.read_reference()
    model.load_state_dict(unpack_weights(weights))  # the tested weights are the stored ones
    network = LogitModel(model, resolved.spec)
    tta = TestTimeAugmentation(network, resolved.dataset.modality, recipe.uses_test_time_augmentation)
    create_pipeline = partial(Pipeline, tta, OODDetector.from_reference(reference), task)

    logits, ood_scores = None, np.zeros(0)  # a dense task's are too large to keep
    if not task.is_dense:
        uncalibrated = create_pipeline(task.create_default_policy()).to(device)
        logit_backend = create_torch_backend(uncalibrated.compute_logits, device)
        logits, ood_scores = _infer_rows(logit_backend, resolved, resolved.get_indices("val"))
    policy = _fit_policy(resolved, logits)
    manifest, pipeline = replace(manifest, rule=policy), create_pipeline(policy).to(device)
    backend = _TimedBackend(create_torch_backend(pipeline, device))
    predictor = Predictor(manifest.create_card(), backend, None, run.read_seen_hashes())  # type: ignore[arg-type]

    outcomes = {}
    for split, file_name in directory.OUTCOME_FILES.items():
        indices = resolved.get_indices(split)
        images = track_progress(_iterate_images(resolved, indices), f"scoring {split}", len(indices))
        predictions: Iterable[Prediction] = predictor.predict_prepared(images)
        if split == "val" and logits is not None:
            outputs = pipeline.calibrate_logits(torch.from_numpy(logits).to(device)).cpu().numpy()
            predictions = map(predictor.create_prediction, images, outputs, ood_scores)
        outcomes[split] = task.build_outcomes(predictions, resolved.dataset.take(indices), policy, reference)
        write_outcomes(outcomes[split], run.path / file_name)

    step_count = state.schedule.step
    batch_size = recipe.get_batch_size(manifest.data["images"]["train"], manifest.machine["ranks"])
    statistics = TrainingStatistics(
        steps=step_count,
        epochs=len(state.history),
        best_epoch=state.best_epoch,
        seconds=state.seconds,
        images_per_second=round(step_count * batch_size / max(state.seconds, 0.01), 1),
        parameters=count_parameters(model),
        multiply_accumulates=count_macs(model, recipe.input_size),
        prediction_milliseconds=round(1000 * float(np.median(backend.seconds_per_image)), 2),
        weights_sha256=hashlib.sha256(weights).hexdigest(),
    )
    manifest = replace(manifest, training=statistics)
    run.write_bytes(directory.WEIGHTS_FILE, weights)
    run.write_history(state.history)
    run.write_json(directory.METRICS_FILE, {split: task.compute_score(table) for split, table in outcomes.items()})
    fold, examples = read_fold(run, manifest), None
    if manifest.should_show_images:
        examples = render_examples(task, outcomes["test"], resolved.dataset, lambda _: predictor)
    run.write_bytes(directory.REPORT_FILE, render_run_report(task, [fold], outcomes["test"], fold.score, examples))
    run.write_json(directory.MANIFEST_FILE, manifest.to_json())  # marks the run as finished
    (run.path / directory.CHECKPOINT_FILE).unlink(missing_ok=True)


class _TimedBackend:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.seconds_per_image: list[float] = []

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Sequence[np.ndarray]:
        start = time.perf_counter()
        outputs = self.backend(inputs)
        self.seconds_per_image.append((time.perf_counter() - start) / len(inputs[PIXELS]))
        return outputs


def _fit_policy(resolved: ResolvedRun, logits: np.ndarray | None) -> DecisionPolicy:
    training, validation = (resolved.dataset.take(resolved.get_indices(split)) for split in ("train", "val"))
    policy = resolved.task.fit_policy(logits, validation, training, resolved.config.decision_options)
    return replace(policy, notes=(*policy.notes, describe_flag_rate(len(_sample_validation_groups(resolved)))))


def _sample_validation_groups(resolved: ResolvedRun) -> np.ndarray:
    """Return the index of one image from each validation group, or from a sample of the groups."""
    indices = resolved.get_indices("val")
    return _subsample_indices(indices[np.unique(resolved.data.loaded.groups[indices], return_index=True)[1]])


def _subsample_indices(indices: np.ndarray) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(indices)[:_MAX_REFERENCE_IMAGES])


def _compute_statistics(resolved: ResolvedRun, indices: np.ndarray) -> torch.Tensor:
    backend = create_torch_backend(lambda inputs: [compute_image_statistics(convert_pixels(inputs[PIXELS]))], _CPU)
    return torch.from_numpy(_infer_rows(backend, resolved, indices)[0])


def _infer_rows(backend: Backend, resolved: ResolvedRun, indices: np.ndarray) -> list[np.ndarray]:
    """Return each output of `backend` for all images at `indices`."""
    inputs, batch_size = resolved.images.inputs, get_inference_batch_size(resolved.recipe.input_size)
    outputs = run_inference(backend, indices, lambda batch: {k: v[list(batch)] for k, v in inputs.items()}, batch_size)
    return [np.stack(rows) for rows in zip(*outputs, strict=True)]


def _iterate_images(resolved: ResolvedRun, indices: np.ndarray) -> Iterator[PreparedImage]:
    names, images = resolved.dataset.rows["image"].tolist(), resolved.images
    for index in indices:
        yield PreparedImage(names[index], {k: v[index] for k, v in images.inputs.items()}, images.geometries[index])
