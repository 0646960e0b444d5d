"""A training step with the faster depthwise backward pass, against PyTorch's own, on one core."""

import argparse
from contextlib import nullcontext

import torch
from timers import Timer, in_rounds, report, timer

from edge_uq.training.depthwise import fast_depthwise
from edge_uq.training.networks import build
from edge_uq.training.recipes import WHOLE_FRAME


def step(arch: str, bfloat16: bool, fast: bool) -> Timer:
    network = build(WHOLE_FRAME.changed(arch=arch), 8, pretrained=False).to(memory_format=torch.channels_last).train()
    views = 255 * torch.rand(WHOLE_FRAME.batch_size, *WHOLE_FRAME.input_spec.shape)

    def work(_: int) -> None:
        with fast_depthwise(network) if fast else nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                loss = network(views).float().square().mean()
            loss.backward()

    return timer(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default=WHOLE_FRAME.arch)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cases = {"ours, bfloat16": (True, True), "PyTorch, bfloat16": (True, False), "PyTorch, float32": (False, False)}
    times = in_rounds({name: step(arguments.arch, *case) for name, case in cases.items()}, arguments.rounds)
    report(times, [(name, "ours, bfloat16", "") for name in list(cases)[1:]])


if __name__ == "__main__":
    main()
