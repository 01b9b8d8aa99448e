"""The worker threads: a few that decode images, and one that runs the models.

The model thread batches all queued images, whichever client sent them. A single image therefore never waits for a
batch to fill, and batches grow with the load.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from lesionkit.inference.predictor import Predictor, PreparedImage
from lesionkit.tasks.types import Prediction
from lesionkit.utils.threads import count_usable_cores

_MAX_DECODERS = 4  # each may hold one full-size image


class _Job(NamedTuple):
    prepared: PreparedImage
    postprocess: Callable[[Prediction], Any]
    future: Future[Any]


class Workers:
    def __init__(self) -> None:
        self._decoders = ThreadPoolExecutor(min(count_usable_cores(), _MAX_DECODERS), "decoder")
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._queues: defaultdict[Predictor, deque[_Job]] = defaultdict(deque)

    async def run_decoder[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.wrap_future(self._decoders.submit(function, *arguments))

    async def run_model[Result](
        self, predictor: Predictor, prepared: PreparedImage, postprocess: Callable[[Prediction], Result]
    ) -> Result:
        """Return `postprocess(prediction)`. It runs on the model thread, so one full-size mask exists at a time."""
        job, queue = _Job(prepared, postprocess, Future()), self._queues[predictor]
        queue.append(job)
        self._model_thread.submit(_run_batch, predictor, queue)
        return await asyncio.wrap_future(job.future)

    def close(self) -> None:
        for pool in (self._decoders, self._model_thread):
            pool.shutdown(cancel_futures=True)


def _run_batch(predictor: Predictor, queue: deque[_Job]) -> None:
    """Run up to one batch of `queue`. Each job submits one call, which finds `queue` empty if earlier ones took all."""
    jobs = [queue.popleft() for _ in range(min(len(queue), predictor.batch_size))]
    _run_jobs(predictor, [job for job in jobs if job.future.set_running_or_notify_cancel()])


def _run_jobs(predictor: Predictor, jobs: list[_Job]) -> None:
    """Resolve every job. The jobs belong to different clients, so an exception fails only the job that caused it."""
    try:
        for job, prediction in zip(jobs, predictor.predict_prepared(job.prepared for job in jobs), strict=True):
            job.future.set_result(job.postprocess(prediction))
    except Exception as error:
        for job in [job for job in jobs if not job.future.done()]:
            if len(jobs) == 1:
                job.future.set_exception(error)
            else:  # the cause may be one image or the batch size, so each job runs again alone
                _run_jobs(predictor, [job])
