"""The shipped model inside an application, on its test split: retakes, repeated tries, the standalone file."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from held_back import held_back
from markdown_tables import table

from edge_uq import Predictor, Verdict
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.calibration.evaluation.bootstrap import Bootstrap, Estimate
from edge_uq.export import write_standalone
from edge_uq.imaging.loading import load_input_image
from edge_uq.live.stillness import StillnessTracker

TRIES = 16
SPOIL: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "untouched (≤ 0.03)": np.copy,
    "Gaussian blur, sigma 3 px (≥ 0.95)": lambda square: cv2.GaussianBlur(square, (0, 0), 3),
    "motion blur, 15 px diagonally (≥ 0.95)": lambda square: cv2.filter2D(square, -1, np.eye(15) / 15),
    "levels times 0.35 (≥ 0.95)": lambda square: cv2.convertScaleAbs(square, alpha=0.35),
    "levels times 2 (≥ 0.95)": lambda square: cv2.convertScaleAbs(square, alpha=2),
    "a white disc on 4% of it": lambda square: cv2.circle(square.copy(), (100, 120), 25, (255, 255, 255), cv2.FILLED),
}


def share(flags: list[bool]) -> Estimate:
    return Bootstrap([str(number) for number in range(len(flags))]).share(np.array(flags))


def retakes(predictor: Predictor, squares: list[np.ndarray]) -> dict[str, Estimate]:
    return {
        f"retake: {name}": share(
            [r.verdict is Verdict.RETAKE for r in predictor.predict_many(map(spoil, squares), method="single")]
        )
        for name, spoil in SPOIL.items()
    }


def placed_again(square: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As a hand would put the dermatoscope back: turned, shifted by up to 5%, and lit up to 3% otherwise."""
    size = len(square)
    move = cv2.getRotationMatrix2D((size / 2, size / 2), rng.uniform(0, 360), 1)
    move[:, 2] += rng.uniform(-0.05, 0.05, 2) * size
    moved = cv2.warpAffine(square, move, (size, size), None, cv2.INTER_LANCZOS4, cv2.BORDER_REFLECT)
    return cv2.convertScaleAbs(moved, alpha=rng.uniform(0.97, 1.03))


def wrong_accepts(predictor: Predictor, melanomas: list[np.ndarray]) -> dict[str, Estimate]:
    rng, first, asking, streamed = np.random.default_rng(0), [], [], []
    for square in melanomas:
        tries, periods = (
            [square, *(placed_again(square, rng) for _ in range(TRIES - 1))],
            StillnessTracker(predictor, None, None, 0),
        )
        answers = (periods.step(frame, number, number) for number, frame in enumerate(tries))
        alone, together = (
            [result.verdict is Verdict.ACCEPT and result.label != "mel" for result in results]
            for results in (predictor.predict_many(tries), [answer.result for answer in answers if answer])
        )
        first.append(alone[0])
        asking.append(any(alone))
        streamed.append(any(together))
    return {
        "melanomas wrongly accepted: one try": share(first),
        f"at any of {TRIES} tries, each asked alone": share(asking),
        f"at any of {TRIES} tries in one stream": share(streamed),
    }


def standalone(predictor: Predictor, squares: list[np.ndarray]) -> dict[str, Estimate]:
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(write_standalone(predictor.bundle.folder, Path(folder) / "one.onnx", T=16), CPU, 2)
    found = [session.run(["verdict", "label"], {"square": square}) for square in squares]
    same = [
        (list(Verdict)[verdict[0]], predictor.classes[label[0]]) == (result.verdict, result.label)
        for (verdict, label), result in zip(found, predictor.predict_many(squares, 16), strict=True)
    ]
    return {"standalone at T=16: the runtime's verdict and label (≥ 0.99)": share(same)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    predictor = Predictor.reference("cpu")
    examples = [image.example for image in held_back(parser.parse_args().data, predictor)]
    squares = [load_input_image(example.path, predictor.bundle.manifest.input).pixels for example in examples]
    melanomas = [square for square, example in zip(squares, examples, strict=True) if example.label == "mel"]
    figures = retakes(predictor, squares) | wrong_accepts(predictor, melanomas) | standalone(predictor, squares[:200])
    print(table(["figure", "value", "n"], [[name, figure, figure.n] for name, figure in figures.items()]))


if __name__ == "__main__":
    main()
