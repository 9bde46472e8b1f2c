"""Round-robin scheduling of the frames of many sources. A source that has no frame ready does not block the others."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from posenet.config.schema import StreamSettings
from posenet.errors import UserError
from posenet.media.images import count_pages, read_image, to_rgb_array
from posenet.media.video import Frame, decode_frames, open_video
from posenet.video.sources import Source, SourceGroup

if TYPE_CHECKING:
    from posenet.video.camera import CameraReader

log = logging.getLogger(__name__)
MAX_OPEN_RECORDINGS = 16  # each has a decoder and an encoder; the others are queued
JOIN_TIMEOUT_SECONDS = 2.0
WAIT_TIMEOUT_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait


class FrameArrival(NamedTuple):
    source: Source
    frame: Frame | None  # None for an image file, which a worker thread decodes with `read_image_frame`


class SourceFailure(NamedTuple):
    source: Source
    error: UserError  # a camera may recover afterwards


class SourceEnd(NamedTuple):
    source: Source
    has_unread_frames: bool = False  # max_frames was reached


SourceEvent = FrameArrival | SourceFailure | SourceEnd


class _Idle(Enum):
    WAITING = auto()
    LOST = auto()


class Scheduler:
    """Interleaves source groups. A source yields no frame while `accepts_frame(source)` is false.

    `events` yields None whenever no source has a frame ready, and stops when every source has ended or is lost.
    """

    def __init__(
        self, groups: Sequence[SourceGroup], settings: StreamSettings, accepts_frame: Callable[[Source], bool]
    ) -> None:
        self._settings, self._accepts_frame, self._frame_ready_event = settings, accepts_frame, threading.Event()
        self._readers: list[CameraReader] = []
        self.events = self._interleave_groups(groups)

    def wait_for_cameras(self) -> None:
        """Block until a camera has a frame or a failure to report, for at most WAIT_TIMEOUT_SECONDS."""
        self._frame_ready_event.wait(WAIT_TIMEOUT_SECONDS)
        self._frame_ready_event.clear()

    def close(self) -> None:
        self.events.close()
        deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        for reader in self._readers:
            reader.join(max(deadline - time.monotonic(), 0))

    def _interleave_groups(self, groups: Sequence[SourceGroup]) -> Generator[SourceEvent | None]:
        active = [self._read_group(group) for group in groups if group[0].is_camera]
        queued = deque(group for group in groups if not group[0].is_camera)
        capacity = len(active) + MAX_OPEN_RECORDINGS
        try:
            while active or queued:
                while queued and len(active) < capacity:
                    active.append(self._read_group(queued.popleft()))
                idle_states = []
                for events in list(active):
                    if (event := next(events, None)) is None:
                        active.remove(events)
                    elif isinstance(event, _Idle):
                        idle_states.append(event)
                    else:
                        yield event
                if len(idle_states) == len(active) and not (queued and len(active) < capacity):
                    if _Idle.WAITING not in idle_states:
                        return
                    yield None
        finally:
            for events in active:
                events.close()

    def _read_group(self, group: SourceGroup) -> Generator[SourceEvent | _Idle]:
        for source in group:
            if source.type == "image":
                yield FrameArrival(source, None)
                continue
            events = self._read_camera(source) if source.is_camera else self._read_recording(source)
            try:
                has_unread_frames = yield from events
            except UserError as error:
                has_unread_frames = False
                yield SourceFailure(source, error)
            yield SourceEnd(source, has_unread_frames)

    def _read_recording(self, source: Source) -> Generator[SourceEvent | _Idle, None, bool]:
        """Yield up to max_frames frames of a video file or an iterable, and return whether a video file has more."""
        every, fps = self._settings.every, self._settings.fps
        if source.type == "video":
            frames = decode_frames(open_video(Path(source.location), source.name), source.name, every)
        else:
            images = itertools.islice(enumerate(source.images), 0, None, every)
            frames = (Frame(to_rgb_array(image), index, index / fps, fps / every) for index, image in images)
        with closing(frames):
            for frame in itertools.islice(frames, self._settings.max_frames):
                while not self._accepts_frame(source):
                    yield _Idle.WAITING
                yield FrameArrival(source, frame)
            try:
                return source.type == "video" and next(frames, None) is not None
            except UserError:  # corruption beyond max_frames is not a failure
                return True

    def _read_camera(self, source: Source) -> Generator[SourceEvent | _Idle, None, bool]:
        """Yield up to max_frames frames, and return whether that limit was reached."""
        from posenet.video.camera import CameraReader  # it imports ssl, which files do not need

        reader, frame_count, is_lost = CameraReader(source, self._settings, self._frame_ready_event), 0, False
        self._readers.append(reader)
        try:
            with suppress(StopIteration):
                while frame_count != self._settings.max_frames:
                    if not self._accepts_frame(source):
                        yield _Idle.WAITING
                    elif isinstance(polled := reader.poll(), Frame):
                        if is_lost:
                            log.warning(f"{source.name} has reconnected.")
                        frame_count, is_lost = frame_count + 1, False
                        yield FrameArrival(source, polled)
                    elif polled and not is_lost:
                        is_lost = True
                        yield SourceFailure(source, polled)
                    else:
                        yield _Idle.LOST if is_lost else _Idle.WAITING
        finally:
            reader.stop()
        return frame_count == self._settings.max_frames


def read_image_frame(source: Source) -> Frame:
    """Return the first image in the file of `source`, and warn if the file contains others."""
    image = read_image(Path(source.location))
    if (count := count_pages(Path(source.location))) > 1:
        log.warning(f"Only the first of the {count} images in {source.name} is read. Split it, or convert it to video.")
    return Frame(image, 0, None)
