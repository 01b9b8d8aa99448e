"""A failure in one job does not reach the other jobs of its batch."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from lesionkit.data.dataset import PIXELS
from lesionkit.server.workers import Workers
from tests.server.servers import TIMEOUT, BackendBlocker, replace_backend


def run_as_one_batch(model, prepared_images, postprocess):
    """Return each job's result or exception. A first job blocks the model thread until all others are queued."""
    blocker, workers = BackendBlocker(model), Workers()

    async def submit_jobs():
        def submit_job(prepared, callback):
            return asyncio.create_task(workers.run_model(blocker.model.predictor, prepared, callback))

        blocking_job = submit_job(prepared_images[-1], str)
        assert await asyncio.to_thread(blocker.entered.wait, TIMEOUT)
        jobs = [submit_job(prepared, postprocess) for prepared in prepared_images]
        await asyncio.sleep(0)
        blocker.released.set()
        await blocking_job
        return await asyncio.gather(*jobs, return_exceptions=True)

    try:
        return asyncio.run(submit_jobs())
    finally:
        workers.close()


@pytest.mark.parametrize("failing_index", [0, 1, 2])
@pytest.mark.parametrize("stage", ["backend", "decide", "postprocess"])
def test_exception_fails_only_its_own_job(classifier, image_paths, stage, failing_index):
    prepared_images = [classifier.predictor.prepare_image(str(index), image_paths["tan"]) for index in range(4)]
    failing = prepared_images[failing_index]
    prepared_images[failing_index] = replace(failing, inputs={PIXELS: np.zeros_like(failing.inputs[PIXELS])})

    def run_backend(inputs):
        pixels = inputs[PIXELS]
        if stage == "backend" and not all(image.any() for image in pixels):
            raise ValueError("backend failed")
        # Two probabilities for three classes make `create_prediction` raise ValueError.
        outputs = [np.array([0.2, 0.3, 0.5] if stage != "decide" or image.any() else [0.5, 0.5]) for image in pixels]
        return outputs, np.zeros(len(pixels))

    def get_image_name(prediction):
        if stage == "postprocess" and prediction.image == failing.image:
            raise ValueError("postprocess failed")
        return prediction.image

    results = run_as_one_batch(replace_backend(classifier, run_backend), prepared_images, get_image_name)
    assert isinstance(results.pop(failing_index), ValueError)
    assert results == [str(index) for index in range(4) if index != failing_index]
