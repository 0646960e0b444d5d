"""The lesions that a stream must know again, so that a second look cannot clear them."""

from collections import deque

from edge_uq.live.recognition import Appearance

MAX_LESIONS = 16


class LesionMemory:
    """Knows a lesion by its picture and, once a host has begun to say where lesions end, by the host's word too."""

    def __init__(self) -> None:
        self._lesions: deque[tuple[Appearance, ...]] = deque(maxlen=MAX_LESIONS)
        """Each one's latest picture and its first. The latest follows a camera that comes closer a step at a time."""
        self._host_marks_lesions = self._holds_current_lesion = False

    def see(self, appearance: Appearance, remember: bool) -> bool:
        """Return whether the lesion was remembered before. However often it is recognised, it takes one place."""
        lesion = next((lesion for lesion in self._lesions if any(map(appearance.resembles, lesion))), None)
        is_known = lesion is not None or self._holds_current_lesion
        if lesion is not None:
            self._lesions.remove(lesion)
            self._lesions.appendleft((appearance, lesion[-1]))
        elif remember:
            self._lesions.appendleft((appearance,))
        self._holds_current_lesion = self._host_marks_lesions and (is_known or remember)
        return is_known

    def next_lesion(self) -> None:
        """The pictures are kept, or this call would be a way to a second try."""
        self._host_marks_lesions, self._holds_current_lesion = True, False

    def next_patient(self) -> None:
        self._lesions.clear()
        self._holds_current_lesion = False
