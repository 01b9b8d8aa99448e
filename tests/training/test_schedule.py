import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lesionkit
from lesionkit.models.spec import Recipe
from lesionkit.training.schedule import Schedule, compute_learning_rate
from tests.training.instrumentation import register_spy_model


def simulate_timed_run(seconds, step_seconds, seed):
    """Return the progress at each step, the finished schedule and the elapsed seconds."""
    generator, schedule, elapsed, progress_values = np.random.default_rng(seed), Schedule(seconds=seconds), 0.0, []
    while not schedule.is_finished:
        progress_values.append(schedule.progress)
        duration = step_seconds * (2 if schedule.progress > 0.6 else 1)
        elapsed += duration * generator.uniform(0.9, 1.0)
        schedule.step += 1
        schedule.end_expired_stages(elapsed, seconds - elapsed, duration)
    return progress_values, schedule, elapsed


@given(st.floats(5, 600), st.floats(0.05, 2), st.integers(0, 99))
def test_timed_schedule_meets_its_budget_and_its_stage_lengths_replay_it(seconds, step_seconds, seed):
    expected, timed, elapsed = simulate_timed_run(seconds, step_seconds, seed)
    assert seconds - 4 * step_seconds <= elapsed <= seconds + step_seconds
    assert expected == sorted(expected)
    replay, progress_values = Schedule(timed.lengths), []
    while not replay.is_finished:
        progress_values.append(replay.progress)
        replay.step += 1
    assert progress_values == expected


def test_timed_schedule_reaches_the_end_of_the_cosine_decay():
    progress_values, _, _ = simulate_timed_run(600, 0.1, 0)
    assert compute_learning_rate(Recipe(), progress_values[-1]) < 1e-4 * Recipe().learning_rate


def test_learning_rate_warms_up_and_then_follows_the_schedule():
    recipe = Recipe(learning_rate=2.0, warmup=0.2)
    rates = [compute_learning_rate(recipe, progress) for progress in (0.1, 0.2, 0.4, 1)]
    assert rates == pytest.approx([1, 2, 1 + math.cos(math.pi / 4), 0])
    assert compute_learning_rate(Recipe(learning_rate=2.0, schedule="constant"), 0.9) == 2


@pytest.mark.parametrize(("start_size", "expected"), [(16, [16, 16, 16, 24, 24]), (0, [24] * 5)])
def test_start_size_applies_only_to_the_early_phase(start_size, expected, class_dataset, tmp_path):
    with register_spy_model() as calls:
        lesionkit.train(class_dataset, tmp_path, model="spy", options={"start_size": start_size}, steps=5)
    assert [batch.images.shape[-1] for batch in calls.batches] == expected
