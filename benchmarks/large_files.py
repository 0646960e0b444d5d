"""`predict` on a 12-megapixel JPEG, against Pillow's reduced decoding of it plus `predict` on a small frame."""

import argparse
import io
from pathlib import Path

import numpy as np
from PIL import Image
from timers import in_rounds, report, timer

from edge_uq import Predictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="a large photograph; it is resized to 4000 x 3000")
    picture, predictor = Image.open(parser.parse_args().image).convert("RGB"), Predictor.reference("cpu")
    picture.resize((4000, 3000), Image.Resampling.LANCZOS).save(file := io.BytesIO(), "JPEG", quality=95)
    large, small = file.getvalue(), np.array(picture.resize((600, 450), Image.Resampling.LANCZOS))

    def baseline(T: int, method: str) -> None:
        decoded = Image.open(io.BytesIO(large))
        decoded.draft("RGB", (320, 320))
        decoded.load()
        predictor.predict(small, T, method)

    timers, ratios = {}, []
    for T, method in ((1, "single"), (8, "both")):
        names = f"{method}, T={T}: the large file", f"{method}, T={T}: decoding and a small frame"
        timers[names[0]] = timer(lambda _, asked=(T, method): predictor.predict(large, *asked), 10)
        timers[names[1]] = timer(lambda _, asked=(T, method): baseline(*asked), 10)
        ratios.append((*names, ""))
    print(f"The file has {len(large) / 1e6:.1f} MB.", end=" ")
    report(in_rounds(timers, 7), ratios)


if __name__ == "__main__":
    main()
