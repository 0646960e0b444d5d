"""`both` at T=100 on a GPU, from a decoded image to a full result, against two usual ways of doing it in PyTorch."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from markdown_tables import table
from timers import Timer, in_rounds, report, timer
from torch.nn import functional
from torch_backend import torch_backend
from torchvision.transforms import v2

from edge_uq import EdgeUQError, Method, Predictor
from edge_uq.bundle import locations
from edge_uq.bundle.manifest import GOLDEN_FILE
from edge_uq.export.runs import masked_network
from edge_uq.runtime.sampler import Sampler
from edge_uq.training.runs import Run

T = 100


def baselines(run: Run, squares: np.ndarray) -> dict[str, Timer]:
    """PyTorch at its defaults, with the views made by torchvision on the GPU."""
    network, ranges = run.network().cuda(), run.record.recipe.views
    body = network.body
    augment = v2.Compose(
        [
            v2.RandomRotation(ranges.rotation, v2.InterpolationMode.BILINEAR),
            v2.RandomResizedCrop(squares.shape[1], ranges.scale, (1 / ranges.ratio, ranges.ratio)),
            v2.RandomHorizontalFlip(),
            v2.RandomVerticalFlip(),
            v2.ColorJitter(ranges.brightness, ranges.contrast, ranges.saturation, ranges.hue),
        ]
    )

    def upload(number: int) -> torch.Tensor:
        return torch.from_numpy(squares[number]).cuda().permute(2, 0, 1) / 255

    @torch.inference_mode()
    def forward(views: torch.Tensor) -> torch.Tensor:
        planes = (255 * views - network.mean.view(3, 1, 1)) / network.std.view(3, 1, 1)
        pooled = body.forward_features(planes).mean((2, 3))
        return body.classifier(functional.dropout(pooled, run.record.recipe.dropout, training=True)).softmax(1)

    def loop(number: int, augmented: bool = True) -> None:
        image = upload(number)
        torch.cat([forward((augment(image) if augmented else image)[None]) for _ in range(T)]).mean(0).cpu()

    def one_batch(number: int) -> None:
        image = upload(number)
        forward(torch.stack([augment(image) for _ in range(T)])).mean(0).cpu()

    return {
        "loop": timer(loop),
        "loop without views": timer(lambda number: loop(number, augmented=False)),
        "torchvision batch": timer(one_batch),
    }


def contenders(run: Run, bundles: list[Path], compiled: bool) -> Iterator[tuple[str, Predictor]]:
    masked = masked_network(run, Method.BOTH)
    for fused in (False, True)[: 1 + compiled]:
        for half in (False, True):
            predictor = Predictor(locations.shipped("bundle"), "cpu", warm_up=False)
            backend = torch_backend(masked, predictor.bundle.manifest.networks[0], "cuda", half, fused)
            predictor.sampler = Sampler(predictor.bundle, "torch", [backend])
            yield f"torch {'fp16' if half else 'fp32'}{' compiled' * fused}", predictor
    for bundle in (locations.shipped("bundle"), *bundles):
        for name in ("tensorrt", "cuda"):
            try:
                predictor = Predictor(bundle, name)
            except EdgeUQError as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
            else:
                yield f"{name} {predictor.name} {predictor.bundle.manifest.precision}", predictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="*", help="the shipped run at other precisions")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compile", action="store_true", help="also fuse the kernels with torch.compile")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("skipped: PyTorch sees no GPU")
        return
    run, cpu = Run.open(locations.shipped("run")), Predictor.reference("cpu")
    picture = cpu.bundle.tensors(GOLDEN_FILE)["square"]
    squares = np.stack([np.roll(picture, shift, axis=1) for shift in range(arguments.rounds + 1)])
    expected = cpu.sampler.draw(picture, [Method.BOTH], T).samples[Method.BOTH]
    timers, gaps = baselines(run, squares), []
    ratios = []
    for name, predictor in contenders(run, arguments.bundles, arguments.compile):
        found = predictor.sampler.draw(picture, [Method.BOTH], T).samples[Method.BOTH]
        gaps.append([name, f"{np.abs(found - expected).max():.1e}"])
        timers[name] = timer(lambda number, p=predictor: p.predict(squares[number], T), 20)
        ratios += [("loop", name, "≥ 20"), ("loop without views", name, ""), ("torchvision batch", name, "")]
        if name == "torch fp32":
            timers[f"{name}, dropout"] = timer(lambda n, p=predictor: p.predict(squares[n], T, "dropout"), 20)
            timers[f"{name}, adaptive"] = timer(lambda n, p=predictor: p.predict(squares[n]), 20)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.")
    report(in_rounds(timers, arguments.rounds), ratios)
    print(table(["back end", "largest gap to the CPU in any sample's probabilities"], gaps))


if __name__ == "__main__":
    main()
