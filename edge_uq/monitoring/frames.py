"""From stored rows to the frames that a camera gave: which were answered, unreadable or the same picture again."""

import logging
from collections import Counter
from collections.abc import Iterable

from edge_uq.monitoring.stored_results import Row, StoredResult
from edge_uq.result import Reason
from edge_uq.schema import StrEnum

log = logging.getLogger(__name__)

# Answers of a live stream or of several photographs, which the calibration's single images cannot have.
_NOT_OF_ONE_IMAGE = {Reason.PROVISIONAL, Reason.REFERRED_BEFORE, Reason.PHOTOGRAPHS_DISAGREE}
# A stream hashes a still picture that must be retaken twice a second. This many in a row may be a pause.
_MAX_PAUSE = 10


class Fault(StrEnum):
    """A frame that shows nothing new."""

    UNREADABLE = "unreadable"
    REPEATED = "repeated"


Frame = StoredResult | Fault


def frames_of(rows: Iterable[Row]) -> list[Frame]:
    """Return the frames, oldest first. A warning counts the rows that are none.

    A picture's answer counts once, since counting it twice would make chance look like drift. A host may well ask
    twice about one picture. From the third time on it is a repeated frame, as a frozen camera gives.
    """
    left_out: Counter[str] = Counter()
    frames: dict[int, Frame] = {}
    places: dict[str, list[int]] = {}
    for number, row in enumerate(_without_reruns(rows, left_out)):
        frames[number] = row.result or Fault.UNREADABLE
        if row.result and Reason.PROVISIONAL in row.result.reasons:
            frames[number] = Fault.REPEATED
        elif row.result and row.result.image_sha256:
            earlier = places.setdefault(row.result.image_sha256, [])
            if len(earlier) == 1:
                del frames[earlier[0]]
                left_out["that a later row answers again"] += 1
            elif earlier:
                frames[number] = Fault.REPEATED
            earlier.append(number)
    if left_out:
        log.warning("rows left out: %s", ", ".join(f"{count} {why}" for why, count in left_out.items()))
    return list(frames.values())


def _without_reruns(rows: Iterable[Row], left_out: Counter[str]) -> Iterable[Row]:
    """Keep the last row of a file that was classified again unchanged, as in each day's run over a growing folder.

    One that follows its twin at once is no such run: a camera writes all its frames to that path.
    Provisional rows are kept only while the very same picture keeps coming. An instrument that was put down gets
    `retake` for hours too, but its sensor's noise makes each frame new.
    """
    kept: dict[int, Row] = {}
    latest: dict[str | None, tuple[int, object]] = {}
    last_content, run = None, 0
    for number, row in enumerate(rows):
        content = row.result.image_sha256 if row.result else Fault.UNREADABLE
        if content:
            last_content, run = content, (run + 1 if content == last_content else 1)
        if row.result and _NOT_OF_ONE_IMAGE.intersection(row.result.reasons):
            if content and run > _MAX_PAUSE and Reason.PROVISIONAL in row.result.reasons:
                kept[number] = row
            else:
                left_out["that are provisional or judge more than one picture"] += 1
            continue
        place, earlier_content = latest.get(row.path, (0, None))
        if row.path and content and content == earlier_content and place < number - 1:
            del kept[place]
            left_out["that a later row answers again"] += 1
        kept[number], latest[row.path] = row, (number, content)
    return kept.values()
