"""Trains a network with one hidden layer. Each epoch ends with a checkpoint, from which it goes on after a restart."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn


def build_model(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def load(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    arrays = np.load(path)
    return torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    output = Path(os.environ.get("MAYFLY_OUTPUT_DIR", "."))
    checkpoint = Path(os.environ.get("MAYFLY_CHECKPOINT_DIR", "."), "last.pt")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = (each.to(device) for each in load(options.data / "train.npz"))
    held_out, answers = (each.to(device) for each in load(options.data / "validation.npz"))
    torch.manual_seed(0)
    model = build_model(options.width).to(device)
    optimizer, metrics = torch.optim.Adam(model.parameters(), lr=options.lr), []
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        metrics = saved["metrics"]

    for epoch in range(len(metrics) + 1, options.epochs + 1):
        torch.manual_seed(epoch)
        for rows in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            metrics.append({"epoch": epoch, "eval_loss": nn.functional.cross_entropy(model(held_out), answers).item()})
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "metrics": metrics}, checkpoint)
        if epoch % 10 == 0:
            print(f"epoch {epoch:3}  eval_loss {metrics[-1]['eval_loss']:.4f}")

    (output / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))
    torch.save({"width": options.width, "model": model.cpu().state_dict()}, output / "model.pt")


if __name__ == "__main__":
    main()
