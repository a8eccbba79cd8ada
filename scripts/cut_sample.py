"""Cuts the embedded sample out of Fashion-MNIST: python scripts/cut_sample.py

It takes the first 600 training images of each class, and the first 2,000 test images.
"""

from pathlib import Path

import numpy as np

from muskox.data.readers import builtin_datasets

whole = {
    name: np.asarray(values) for name, values in builtin_datasets.read("fashion-mnist").items()
}
train = np.sort(np.concatenate([np.flatnonzero(whole["y_train"] == k)[:600] for k in range(10)]))
np.savez_compressed(
    Path(__file__).parents[1] / "src/muskox/data/sample/fashion-mnist.npz",
    x_train=whole["x_train"][train],
    y_train=whole["y_train"][train].astype(np.uint8),
    x_test=whole["x_test"][:2000],
    y_test=whole["y_test"][:2000].astype(np.uint8),
    class_names=whole["class_names"],
)
