"""`both` at T=100 on a GPU, from a decoded image to a full result, against two usual ways of doing it in PyTorch.

The `torch` rows run PyTorch's kernels on edge-uq's own pinned buffers and CUDA graphs, in the place of an engine.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from markdown_tables import table
from timers import Timer, in_rounds, report, timer
from torch.nn import functional
from torch_backend import TorchGraph, torch_backend
from torchvision.transforms import v2

from edge_uq import EdgeUQError, Method, Predictor
from edge_uq.backends.protocol import Capacity
from edge_uq.bundle import locations
from edge_uq.bundle.manifest import GOLDEN_FILE
from edge_uq.export.runs import masked_network
from edge_uq.runtime.registry import BACKENDS, installed_backends
from edge_uq.runtime.sampler import Sampler
from edge_uq.training.runs import Run

BOTH = [Method.BOTH]
_TARGET_MS = 3


def baselines(run: Run, squares: np.ndarray, device: str, T: int) -> dict[str, Timer]:
    """PyTorch at its defaults, with the views made by torchvision on the GPU."""
    network, ranges = run.network().to(device), run.record.recipe.views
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
        return torch.from_numpy(squares[number]).to(device).permute(2, 0, 1) / 255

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


def through_torch(graph: TorchGraph, capacity: Capacity | None = None) -> Predictor:
    predictor = Predictor(locations.shipped("bundle"), "cpu", warm_up=False)
    backend = torch_backend(graph, predictor.bundle.manifest.networks[0])
    backend.capacity = capacity or backend.capacity
    predictor.sampler = Sampler(predictor.bundle, "torch", [backend])
    return predictor


def engines(bundles: list[Path]) -> Iterator[tuple[str, Predictor]]:
    for name in (name for name in installed_backends() if BACKENDS[name].on_gpu):
        for bundle in (locations.shipped("bundle"), *bundles):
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
    parser.add_argument("--rehearse", action="store_true", help="go through it on the CPU, with a fake CUDA runtime")
    arguments = parser.parse_args()
    if arguments.rehearse:
        from cuda import bindings
        from fake_cuda import FakeCuda

        bindings.runtime = FakeCuda()
    elif not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; --rehearse tries this script without one")
    device, T, repeats, rounds = ("cpu", 3, 1, 1) if arguments.rehearse else ("cuda", 100, 20, arguments.rounds)
    run, cpu = Run.open(locations.shipped("run")), Predictor.reference("cpu")
    picture = cpu.bundle.tensors(GOLDEN_FILE)["square"]
    squares = np.stack([np.roll(picture, shift, axis=1) for shift in range(rounds + 1)])
    expected = cpu.sampler.draw(picture, BOTH, T).samples[Method.BOTH]
    masked = masked_network(run, Method.BOTH)
    graphs = {
        f"torch {'fp16' if half else 'fp32'}{' compiled' * fused}": TorchGraph(masked, device, half, fused)
        for fused in (False, True)[: 1 + arguments.compile]
        for half in (False, True)
    }
    contenders = {name: through_torch(graph) for name, graph in graphs.items()} | dict(engines(arguments.bundles))

    timers, ratios, gaps = baselines(run, squares, device, T), [], {}
    singly = through_torch(TorchGraph(masked, device), Capacity(images=1, views=1, rows=2))
    timers["loop of CUDA graphs"] = timer(lambda number: singly.predict(squares[number], T))
    others = list(timers)
    for name, predictor in contenders.items():
        for _ in range(3):  # The third is a replay.
            found = predictor.sampler.draw(picture, BOTH, T).samples[Method.BOTH]
        gaps[name] = np.abs(found - expected).max()
        timers[name] = timer(lambda number, p=predictor: p.predict(squares[number], T), repeats)
        timers[f"{name}, samples alone"] = timer(lambda n, p=predictor: p.sampler.draw(squares[n], BOTH, T), repeats)
        ratios += [(other, name, "≥ 20" * (other == "loop")) for other in others]
    replayed = {name: graph.runner.graphs > 0 for name, graph in graphs.items()}
    first = contenders["torch fp32"]
    timers["torch fp32, dropout"] = timer(lambda n: first.predict(squares[n], T, "dropout"), repeats)
    timers["torch fp32, adaptive"] = timer(lambda n: first.predict(squares[n]), repeats)

    times = in_rounds(timers, rounds)
    where = "A rehearsal on the CPU, whose times mean nothing" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"{where}. PyTorch {torch.__version__}, T={T}.")
    report(times, ratios)
    rows = [
        [name, f"{gap:.1e}", {True: "yes", False: "NO", None: ""}[replayed.get(name)]] for name, gap in gaps.items()
    ]
    print(table(["back end", "largest gap to the CPU's INT8 probabilities", "replayed as a CUDA graph"], rows))
    best, fastest = min((1000 * np.median(times[name]), name) for name in contenders)
    print(f"The fastest whole result is {fastest}'s, in {best:.2f} ms. The target on an H100 is {_TARGET_MS} ms.")


if __name__ == "__main__":
    main()
