"""Tests a model on the images that had no part in choosing it, and passes it on as the run's artifact."""

import argparse
import json
import os
import shutil
from pathlib import Path

import torch
from fit import build_model, load


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    output = Path(os.environ.get("MAYFLY_OUTPUT_DIR", "."))

    saved = torch.load(options.model / "model.pt")
    model = build_model(saved["width"])
    model.load_state_dict(saved["model"])
    images, labels = load(options.data / "test.npz")
    with torch.no_grad():
        accuracy = (model(images).argmax(dim=1) == labels).float().mean().item()

    print(f"test accuracy {accuracy:.4f}")
    (output / "metrics.jsonl").write_text(json.dumps({"accuracy": accuracy}) + "\n")
    shutil.copyfile(options.model / "model.pt", output / "model.pt")


if __name__ == "__main__":
    main()
