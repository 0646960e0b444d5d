"""How often `monitor` raises its alarm: on draws of test lesions, where it should not, and on other pictures."""

import argparse
from pathlib import Path

import numpy as np
from held_back import held_back
from markdown_tables import table

from edge_uq import Predictor
from edge_uq.calibration.evaluation.bootstrap import Bootstrap
from edge_uq.folders import find_images
from edge_uq.monitoring.drift import compare
from edge_uq.monitoring.stored_results import StoredResult

LESIONS, DRAWS = 200, 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real images")
    data, predictor, rng = parser.parse_args().data, Predictor.reference(), np.random.default_rng(0)

    def answers(paths: list[Path]) -> list[StoredResult]:
        return [StoredResult.model_validate(result.as_json_dict()) for result in predictor.predict_many(paths)]

    images, lesions = held_back(data / "dermoscopy", predictor), {}
    for image, result in zip(images, answers([image.example.path for image in images]), strict=True):
        lesions.setdefault(image.group, []).append(result)
    own, phone = list(lesions.values()), answers(list(find_images(data / "phone-photos")))

    def draw(pool: list, count: int = LESIONS) -> list:
        return [pool[place] for place in rng.choice(len(pool), count, replace=False)]

    def one_of_each(count: int = LESIONS) -> list[StoredResult]:
        return [draw(photographs, 1)[0] for photographs in draw(own, count)]

    cases = {
        f"{LESIONS} test lesions, one photograph of each": one_of_each,
        f"{LESIONS} test lesions, all their photographs": lambda: [one for group in draw(own) for one in group],
        f"{LESIONS} test images": lambda: draw([one for group in own for one in group]),
        f"{LESIONS} phone photographs": lambda: draw(phone),
        "50 phone photographs": lambda: draw(phone, 50),
        "150 test lesions and 50 phone photographs": lambda: one_of_each(150) + draw(phone, 50),
    }
    boot = Bootstrap(range(DRAWS))
    rows = [
        [name, boot.share(np.array([compare(case(), predictor.bundle).alarm for _ in range(DRAWS)]))]
        for name, case in cases.items()
    ]
    print(f"{len(own)} test lesions and {len(phone)} phone photographs to draw from.")
    print(table(["results", f"alarms, of {DRAWS} draws"], rows))


if __name__ == "__main__":
    main()
