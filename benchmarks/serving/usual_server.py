"""The server that people write for an ONNX file: FastAPI, Pillow and one call of ONNX Runtime."""

import json
import sys

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image, ImageOps

model, port, threads = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)  # or it would count cores that it may not use
session = onnxruntime.InferenceSession(model, options)
about = json.loads(session.get_modelmeta().custom_metadata_map["muskox"])
channels, height, width = about["input_shape"]
app = FastAPI()


@app.get("/health")
def health():
    return {}


@app.post("/predict")
def predict(image: UploadFile):
    photo = ImageOps.exif_transpose(Image.open(image.file)).convert("L" if channels == 1 else "RGB")
    fit = ImageOps.pad if about["pad"] else Image.Image.resize
    pixels = np.atleast_3d(fit(photo, (width, height), Image.Resampling.BILINEAR))
    x = pixels.transpose(2, 0, 1)[None] / np.float32(255)
    (logits,), _ = session.run(None, {"images": x, "open_set": np.array(True)})
    odds = np.exp(logits[:-1] - logits[:-1].max())
    name = [*about["classes"], None][logits.argmax()]
    return {"path": image.filename, "class": name, "probability": float(odds.max() / odds.sum())}


uvicorn.run(app, port=int(port))
