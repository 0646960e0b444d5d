"""A dermatoscope viewer: a camera or a video file, with the verdict drawn on each frame.

The window needs opencv-python in the place of opencv-python-headless. In it, N starts the next patient and Q quits.
"""

import argparse
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from edge_uq import Answer, EdgeUQError, LiveStream, Predictor, Verdict

GREY, AMBER, GREEN, RED = (90, 90, 90), (0, 120, 220), (60, 140, 30), (40, 40, 190)  # Blue, green, red.


def caption(answer: Answer | None) -> tuple[str, tuple[int, int, int]]:
    if answer and answer.result.verdict is Verdict.RETAKE:
        return f"RETAKE: {answer.result.reasons[0]}", RED
    if answer is None or not answer.final:
        return "Hold still", GREY
    result = answer.result
    if result.verdict is Verdict.ACCEPT:
        return f"ACCEPT: {result.label} {min(result.confidence, 0.99):.2f}", GREEN
    return f"REFER: {', '.join(result.reasons)}", AMBER


def draw(frame: np.ndarray, answer: Answer | None) -> None:
    """A border in the verdict's colour, and the caption."""
    text, colour = caption(answer)
    height, width = frame.shape[:2]
    band = max(24, height // 12)
    cv2.rectangle(frame, (0, 0), (width - 1, height - 1), colour, 2)
    cv2.rectangle(frame, (0, 0), (width, band), colour, cv2.FILLED)
    cv2.putText(frame, text, (8, band * 3 // 4), cv2.FONT_HERSHEY_SIMPLEX, band / 50, (255, 255, 255), 1, cv2.LINE_AA)


def report(answer: Answer) -> None:
    if answer.final:
        print(f"frame {answer.frame}: {caption(answer)[0]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a camera's number, or a video file")
    parser.add_argument("--model", type=Path, help="a bundle; by default the shipped one")
    parser.add_argument("--save", type=Path, metavar="FILE.avi", help="write the frames, and open no window")
    parser.add_argument("--every-frame", action="store_true", help="wait for each frame's answer, and drop none")
    arguments = parser.parse_args()
    if arguments.save and arguments.save.exists():
        sys.exit(f"{arguments.save}: exists; choose another name")
    is_camera = arguments.source.isdigit()
    capture = cv2.VideoCapture(int(arguments.source) if is_camera else arguments.source)
    if not capture.isOpened():
        sys.exit(f"{arguments.source}: no such camera, or not a video that OpenCV can read")
    rate, writer = capture.get(cv2.CAP_PROP_FPS) or 30, None
    predictor = Predictor(arguments.model) if arguments.model else Predictor.reference()
    with predictor, LiveStream(predictor, channels="bgr", on_answer=report) as stream:
        start = time.monotonic()
        while (frame := capture.read()[1]) is not None:
            seconds = time.monotonic() - start if is_camera else stream.submitted / rate
            if not arguments.every_frame:
                time.sleep(max(0, start + seconds - time.monotonic()))  # A file plays at its own pace.
            stream.submit(frame, seconds)
            draw(frame, stream.wait() if arguments.every_frame else stream.latest)
            if arguments.save:
                writer = writer or cv2.VideoWriter(
                    arguments.save, cv2.VideoWriter.fourcc(*"MJPG"), rate, frame.shape[1::-1]
                )
                if not writer.isOpened():
                    sys.exit(f"{arguments.save}: cannot be written")
                writer.write(frame)
                continue
            try:
                cv2.imshow("edge-uq: not a medical device", frame)
            except cv2.error:
                sys.exit(
                    "this OpenCV has no windows; give --save, or install opencv-python in place of the headless one"
                )
            if (key := cv2.waitKey(1)) == ord("q"):
                break
            if key == ord("n"):
                stream.next_patient()
        stream.wait()
    if writer:
        writer.release()


if __name__ == "__main__":
    try:
        main()
    except EdgeUQError as error:
        sys.exit(str(error))
