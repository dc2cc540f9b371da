"""
Splits handwritten digits into data for training, for choosing a model, and for testing it.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI).
"""

import os
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits


def main() -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    for name, rows in zip(("train", "validation", "test"), np.split(order, [1200, 1500]), strict=True):
        path = Path(os.environ.get("MAYFLY_OUTPUT_DIR", "."), f"{name}.npz")
        np.savez(path, images=(digits.data[rows] / 16).astype("float32"), labels=digits.target[rows])
        print(f"{name}: {len(rows)} images")


if __name__ == "__main__":
    main()
