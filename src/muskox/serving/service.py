"""A classifier as an HTTP service."""

import asyncio
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import prometheus_client as prometheus
import uvicorn
from starlette.datastructures import FormData
from starlette.responses import Response

from muskox import cpu
from muskox.data.decoders import image_files
from muskox.errors import printable
from muskox.serving.http import server, uploads
from muskox.serving.http.server import Reply
from muskox.serving.predictions import Options, PictureClassifier
from muskox.serving.predictor import Predictor

MAX_CALLERS = 64
_MOST_IN_BATCH = 4  # for each of two cores. More would take memory, and be no faster


class _Batcher:
    """Takes the waiting pictures together, and never waits for more."""

    def __init__(self, classify: PictureClassifier) -> None:
        self._classify, self._size = (
            classify,
            min(_MOST_IN_BATCH * min(2, cpu.cores()), classify.batch_size),
        )
        self._waiting: deque[tuple[BinaryIO, Future[Reply]]] = deque()
        self._worker = ThreadPoolExecutor(1)

    def submit(self, file: BinaryIO) -> Future[Reply]:
        self._waiting.append((file, future := Future[Reply]()))
        future.set_running_or_notify_cancel()  # from here on it cannot be cancelled
        self._worker.submit(self._run_batch)
        return future

    def _run_batch(self) -> None:
        batch = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
        try:
            results = self._classify([file for file, _ in batch])
        except Exception as error:  # each caller must hear of it
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)


def build(model: Predictor, options: Options, api_key: str | None) -> uvicorn.Server:
    batcher = _Batcher(PictureClassifier(model, options, image_files.UPLOADS))
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    seconds = prometheus.Histogram(
        "muskox_request_seconds", "Calls of /predict.", ["status"], registry=registry
    )
    answers = prometheus.Counter(
        "muskox_answers", "Answers by class, which is empty for none.", ["class"], registry=registry
    )

    async def predict(form: FormData) -> Reply:
        if len(form.getlist("image")) > 1:
            raise uploads.RefusedError(400, "Send one picture in each request.")
        upload = uploads.image(form)
        result = await asyncio.wrap_future(batcher.submit(upload.file))
        if "error" in result:
            raise uploads.RefusedError(400, f"The picture cannot be read: {result['error']}.")
        answers.labels(result["class"] or "").inc()
        return {"path": printable(upload.filename or "")} | result

    def observe(path: str, status: int, spent: float) -> None:
        if path.rstrip("/") == "/predict":
            seconds.labels(status).observe(spent)

    def show_metrics() -> Response:
        kind = prometheus.CONTENT_TYPE_LATEST
        return Response(prometheus.generate_latest(registry), headers={"Content-Type": kind})

    service = server.Service(
        routes={"/predict": server.Route(predict)},
        check_health=lambda: None,
        fault="The model cannot be used.",
        usage="Send a POST to /predict, with a picture in the form field 'image'.",
        files=server.read_files(Path(__file__).with_name("static")),
        most_queued=MAX_CALLERS,
        metrics=show_metrics,
        observe=observe,
    )
    return server.build(service, api_key)
