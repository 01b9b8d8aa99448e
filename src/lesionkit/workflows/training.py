"""Training of one resolved run, from its start or from its checkpoint."""

from dataclasses import replace
from pathlib import Path

from lesionkit.data.cache import load_cached_images
from lesionkit.errors import LesionkitError
from lesionkit.models.pretrained import disable_pretrained_weights
from lesionkit.models.serialization import load_run_model, pack_weights
from lesionkit.runs.directory import CHECKPOINT_FILE, WEIGHTS_FILE, RunDirectory
from lesionkit.training.batch_loader import BatchLoader
from lesionkit.training.checkpoint import TrainingState, restore_checkpoint, serialize_checkpoint
from lesionkit.training.distillation import Teacher
from lesionkit.training.distributed import DistributedContext
from lesionkit.training.fine_tuning import load_initial_weights
from lesionkit.training.sampling import compute_sampling_weights
from lesionkit.training.schedule import Schedule
from lesionkit.training.seeding import seed_generators
from lesionkit.training.step import TrainingStep
from lesionkit.training.tensorboard import write_curves
from lesionkit.training.trainer import Trainer
from lesionkit.utils.progress import logger
from lesionkit.workflows.finalization import finalize_run, initialize_run
from lesionkit.workflows.lineage import match_teacher_outputs
from lesionkit.workflows.resolution import ResolvedRun, create_preprocessing


def train_run(
    resolved: ResolvedRun, run: RunDirectory, context: DistributedContext, show_images: bool, tensorboard: bool
) -> None:
    """Train and finalize `run`, which the main process has locked. A started run is resumed."""
    config, manifest = resolved.config, resolved.create_manifest(run.path, show_images, context.world_size)
    is_resumed = context.is_main_process and run.is_started
    if is_resumed and (changes := run.record().find_changes(manifest.settings, manifest.digests)):
        raise LesionkitError(
            f"The run in {run.path} cannot be resumed: {'; '.join(changes)}. "
            f"Start a new run with another --out, or undo the change and use: {run.record().command} --resume"
        )
    if context.broadcast_scalar(is_resumed and run.is_finished):
        logger.info(f"The run in {run.path} has already finished.")
        return
    checkpoint = context.broadcast_bytes(run.read_checkpoint() if is_resumed else b"")

    with seed_generators(config.seed, resolved.device):
        step = _create_step(resolved, context, is_new=not checkpoint)
    if checkpoint:
        with run.translate_read_errors(CHECKPOINT_FILE):
            state, best_weights = restore_checkpoint(step, checkpoint)
        logger.info(f"Resuming after epoch {len(state.history)}.")
    else:
        lengths = list(config.steps) or [resolved.recipe.epochs * step.loader.steps_per_epoch]
        schedule = Schedule(seconds=60 * config.minutes) if config.minutes else Schedule(lengths)
        state, best_weights = TrainingState(schedule), {}
        if context.is_main_process:
            initialize_run(resolved, run, manifest)
    for line in resolved.describe_training():
        logger.info(line)
    trainer = Trainer(step, state, best_weights, config.seed)
    trainer.fit(lambda: _save_epoch(trainer, run, tensorboard))
    if not context.is_main_process:
        return
    if tensorboard:  # the last epochs may have had no checkpoint
        write_curves(run.path / "tensorboard", state.history)
    if config.minutes:  # the recorded command has the steps that were taken, so that it repeats the run
        config = replace(config, minutes=None, steps=state.schedule.get_replay_lengths())
    manifest = replace(manifest, command=config.format_command(str(run.path), resolved.default_options, show_images))
    step.model.load_state_dict(trainer.best_weights)
    finalize_run(step.model, resolved, run, manifest, state)


def _create_step(resolved: ResolvedRun, context: DistributedContext, is_new: bool) -> TrainingStep:
    config, task, recipe = resolved.config, resolved.task, resolved.recipe
    needs_weights = is_new and not config.init
    model_config = resolved.model_config if needs_weights else disable_pretrained_weights(resolved.model_config)
    model = resolved.spec.build(model_config, len(task.output_names), recipe.input_size)
    if is_new and config.init:
        load_initial_weights(RunDirectory(Path(config.init)), model, task)
    training_indices, validation_indices = resolved.get_indices("train"), resolved.get_indices("val")
    loader = BatchLoader(
        task,
        resolved.dataset.modality,
        resolved.images.inputs,
        resolved.targets,
        training_indices,
        compute_sampling_weights(resolved.dataset.labels[training_indices], recipe.balance),
        validation_indices[~task.select_calibration_images(resolved.dataset.take(validation_indices))],
        recipe,
        context,
        resolved.device,
    )
    teacher = _load_teacher(RunDirectory(Path(config.teacher)), resolved, loader) if config.teacher else None
    return TrainingStep(model, resolved.spec, loader, resolved.precision, teacher)


def _load_teacher(run: RunDirectory, resolved: ResolvedRun, student_loader: BatchLoader) -> Teacher:
    model, spec, recipe = load_run_model(run)
    images = load_cached_images(resolved.dataset, create_preprocessing(resolved.dataset, recipe.input_size))
    recipe = replace(resolved.recipe, input_size=recipe.input_size, start_size=0)
    loader = replace(student_loader, inputs=images.inputs, recipe=recipe)
    return Teacher(model, spec, match_teacher_outputs(resolved.task, run), loader)


def _save_epoch(trainer: Trainer, run: RunDirectory, tensorboard: bool) -> None:
    run.write_bytes(CHECKPOINT_FILE, serialize_checkpoint(trainer.step, trainer.state, trainer.best_weights))
    if trainer.state.best_epoch > trainer.saved_epoch:
        run.write_bytes(WEIGHTS_FILE, pack_weights(trainer.best_weights, compact=False))
    run.write_history(trainer.state.history)
    if tensorboard:
        write_curves(run.path / "tensorboard", trainer.state.history)
