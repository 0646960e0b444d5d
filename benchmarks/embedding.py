"""The shipped model inside an application, on its test split: retakes and repeated tries."""

import argparse
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from held_back import held_back
from markdown_tables import table

from edge_uq import LiveStream, Predictor, Verdict
from edge_uq.calibration.evaluation.bootstrap import Bootstrap, Estimate

TRIES = 16
SPOIL: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "untouched": np.copy,
    "Gaussian blur, sigma 3 px": lambda frame: cv2.GaussianBlur(frame, (0, 0), 3),
    "motion blur, 15 px diagonally": lambda frame: cv2.filter2D(frame, -1, np.eye(15) / 15),
    "levels times 0.35": lambda frame: cv2.convertScaleAbs(frame, alpha=0.35),
    "levels times 2": lambda frame: cv2.convertScaleAbs(frame, alpha=2),
    "a white disc on 4% of it": lambda frame: cv2.circle(frame.copy(), (150, 120), 33, (255, 255, 255), cv2.FILLED),
}


def share(flags: list[bool]) -> Estimate:
    return Bootstrap([str(number) for number in range(len(flags))]).share(np.array(flags))


def retakes(predictor: Predictor, frames: list[np.ndarray]) -> dict[str, Estimate]:
    return {
        f"retake: {name}": share(
            [r.verdict is Verdict.RETAKE for r in predictor.predict_many(map(spoil, frames), method="single")]
        )
        for name, spoil in SPOIL.items()
    }


def placed_again(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As a hand would put the dermatoscope back: turned, shifted by up to 5%, and lit up to 3% otherwise."""
    size = frame.shape[1::-1]
    move = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), rng.uniform(0, 360), 1)
    move[:, 2] += rng.uniform(-0.05, 0.05, 2) * size
    moved = cv2.warpAffine(frame, move, size, None, cv2.INTER_LANCZOS4, cv2.BORDER_REFLECT)
    return cv2.convertScaleAbs(moved, alpha=rng.uniform(0.97, 1.03))


def wrong_accepts(predictor: Predictor, melanomas: list[np.ndarray]) -> dict[str, Estimate]:
    rng, first, asking, streamed, at_once = np.random.default_rng(0), [], [], [], []
    for frame in melanomas:
        tries, answers = [frame, *(placed_again(frame, rng) for _ in range(TRIES - 1))], []
        with LiveStream(predictor, hold=0, on_answer=answers.append) as stream:
            for number, one in enumerate(tries):
                stream.submit(one, number)
                stream.wait()
        alone, together = (
            [result.verdict is Verdict.ACCEPT and result.label != "mel" for result in results]
            for results in (predictor.predict_many(tries), [answer.result for answer in answers])
        )
        first.append(alone[0])
        asking.append(any(alone))
        streamed.append(any(together))
        at_once.append(any(alone) and predictor.predict_lesion(tries).verdict is Verdict.ACCEPT)
    return {
        "melanomas wrongly accepted: one try": share(first),
        f"at any of {TRIES} tries, each asked alone": share(asking),
        f"at any of {TRIES} tries in one stream": share(streamed),
        f"with all {TRIES} tries given to predict_lesion": share(at_once),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    predictor = Predictor.reference("cpu")
    examples = [image.example for image in held_back(parser.parse_args().data, predictor)]
    frames = [cv2.imread(example.path, cv2.IMREAD_COLOR_RGB) for example in examples]
    melanomas = [frame for frame, example in zip(frames, examples, strict=True) if example.label == "mel"]
    figures = retakes(predictor, frames) | wrong_accepts(predictor, melanomas)
    print(table(["figure", "value", "n"], [[name, figure, figure.n] for name, figure in figures.items()]))


if __name__ == "__main__":
    main()
