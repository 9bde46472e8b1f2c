from contextlib import closing

from posenet.config.schema import StreamSettings
from posenet.video.scheduler import FrameArrival, Scheduler, SourceFailure, read_image_frame
from posenet.video.sources import resolve_sources


def read_frames(source, reconnect=0, **options):
    """Yield the frames that a pipeline would receive."""
    settings = StreamSettings(reconnect=reconnect, **options)
    with closing(Scheduler(resolve_sources(source), settings, accepts_frame=lambda _: True)) as scheduler:
        for event in scheduler.events:
            if isinstance(event, SourceFailure):
                raise event.error
            if isinstance(event, FrameArrival):
                yield event.frame or read_image_frame(event.source)
            elif event is None:
                scheduler.wait_for_cameras()
