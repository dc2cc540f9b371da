"""Learns whether a point lies inside a circle, by logistic regression. It needs nothing but Python."""

import argparse
import json
import math
import os
import random
from pathlib import Path

Example = tuple[list[float], bool]


def examples(count: int, seed: int) -> list[Example]:
    chance = random.Random(seed)
    points = [(chance.uniform(-1, 1), chance.uniform(-1, 1)) for _ in range(count)]
    return [([1, x, y, x * x, y * y], math.hypot(x - 0.1, y) < 0.75) for x, y in points]


def predict(weights: list[float], features: list[float]) -> float:
    return (1 + math.tanh(sum(weight * feature for weight, feature in zip(weights, features, strict=True)) / 2)) / 2


def evaluate(weights: list[float], held_out: list[Example]) -> dict[str, float]:
    of_the_truth = [
        predict(weights, features) if inside else 1 - predict(weights, features) for features, inside in held_out
    ]
    return {
        "loss": -sum(math.log(max(chance, 1e-12)) for chance in of_the_truth) / len(held_out),
        "accuracy": sum(chance > 0.5 for chance in of_the_truth) / len(held_out),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--lr", type=float, default=0.05)
    options = parser.parse_args()
    output = Path(os.environ.get("MAYFLY_OUTPUT_DIR", "."))
    training, held_out, weights = examples(500, seed=1), examples(500, seed=2), [0.0] * 5
    for epoch in range(1, options.epochs + 1):
        for features, inside in training:
            step = options.lr * (inside - predict(weights, features))
            weights = [weight + step * feature for weight, feature in zip(weights, features, strict=True)]
        metrics = evaluate(weights, held_out)
        print(f"epoch {epoch}: loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.3f}", flush=True)
        with (output / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"epoch": epoch, **metrics}) + "\n")
    (output / "model.json").write_text(json.dumps({"weights": weights}))


if __name__ == "__main__":
    main()
