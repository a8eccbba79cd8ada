"""The service's speed and memory, as the real DeepStack client finds them."""

import io
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
from deepstack.core import DeepstackException, DeepstackFace
from PIL import Image, ImageOps

from muskox import MuskoxError

CLIENTS = 8
_FRAME = (1280, 720)
_STAGES = 4


def frame(portrait: Path, background: Path | None, faces: int = 1) -> bytes:
    """A 720p JPEG. A busy background gives the detector more to reject than a plain one."""
    canvas = Image.new("RGB", _FRAME, "grey")
    if background:
        canvas = ImageOps.fit(Image.open(background).convert("RGB"), _FRAME)
    person = ImageOps.contain(
        Image.open(portrait).convert("RGB"), (_FRAME[0] // max(2, faces), 720)
    )
    for index in range(faces):
        canvas.paste(person, (index * person.width, _FRAME[1] - person.height))
    canvas.save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()


@contextmanager
def serving(model: Path, gallery: Path) -> Iterator[tuple[DeepstackFace, psutil.Process]]:
    command = [sys.executable, "-m", "muskox", "faces", "serve", model, "--gallery", gallery]
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (port := server.stdout.readline().rpartition(":")[2].strip()):
                raise MuskoxError("The service did not start.")
            yield DeepstackFace("127.0.0.1", int(port), timeout=120), psutil.Process(server.pid)
        finally:
            server.terminate()


def measure(
    model: Path, gallery: Path, portrait: Path, background: Path | None, requests: int, photos=()
) -> dict:
    with serving(model, gallery) as (client, server):

        def seconds(content: bytes, faces: int = 1) -> float | None:
            started = time.perf_counter()
            try:
                answered = len(client.recognize(content)) == faces
            except DeepstackException:
                answered = False
            return time.perf_counter() - started if answered else None

        def summarise(times: list[float | None]) -> dict[str, int]:
            used.append(sum(server.cpu_times()[:2]))
            return _summary(times) | {"cpu_ms": round(1000 * (used[-1] - used[-2]) / len(times))}

        figures, used = {}, []
        for faces in (1, 4):
            content = frame(portrait, background, faces)
            client.recognize(content)
            used.append(sum(server.cpu_times()[:2]))
            times = [seconds(content, faces) for _ in range(max(2, requests // 8))]
            figures[f"1 client, {faces} face{'s' * (faces > 1)}"] = summarise(times)
        content, times, memory = frame(portrait, background), [], []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for _ in range(_STAGES):
                times += pool.map(seconds, [content] * max(CLIENTS, requests // _STAGES))
                memory.append(round(server.memory_info().rss / 2**20))
        figures[f"{CLIENTS} clients, 1 face"] = summarise(times)
        found = {path.name: len(client.recognize(path.read_bytes())) for path in photos}
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
    return {"latency": figures, "mebibytes": memory, "photos": found, "peak": int(peak) // 1024}


def _summary(times: list[float | None]) -> dict[str, int]:
    answered = [1000 * time for time in times if time is not None]
    if len(answered) < 2:
        raise MuskoxError("The service did not find the faces. Give a portrait of one person.")
    return {
        "requests": len(times),
        "errors": len(times) - len(answered),
        "median_ms": round(statistics.median(answered)),
        "p95_ms": round(statistics.quantiles(answered, n=20, method="inclusive")[-1]),
    }
