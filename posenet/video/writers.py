"""The output files of a prediction run: poses.jsonl, poses.csv, MOT tracks, and rendered images and videos."""

import csv
import io
import json
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from posenet.config.schema import PredictOptions
from posenet.media.images import write_image
from posenet.media.mp4 import Mp4Writer
from posenet.structures.model_info import ModelInfo
from posenet.structures.poses import NO_TRACK, Poses
from posenet.system.files import AppendOnlyFile, escape_csv_formula
from posenet.video.pipeline import Writer
from posenet.video.pseudo_labels import PseudoLabelDataset
from posenet.video.results import FrameResult
from posenet.video.sources import POSES_FILE, NameRegistry, Source, select_image_suffix

CSV_FILE, TRACKS_FILE = "poses.csv", "tracks.txt"
MAX_STEM_BYTES = 200  # of a file system's 255; the rest is for numbers, timestamps and suffixes


class RunOutput:
    """The files that the writers of all sources share. `directory` starts empty, so no output replaces an input."""

    def __init__(self, directory: Path, options: PredictOptions, sources: Sequence[Source], info: ModelInfo) -> None:
        self._directory, self._options = directory, options
        self._has_one_video = sum(source.type != "image" for source in sources) == 1
        self._dataset = PseudoLabelDataset(directory, options.labels, info) if options.labels else None
        self.file_names = defaultdict[str, list[str]](list)  # by source name
        self._names, self._jsonl_file = NameRegistry(), AppendOnlyFile(directory / POSES_FILE)
        self._csv_file: AppendOnlyFile | None = None
        # Closing a video remuxes it, which must not block the other sources.
        self._executor, self._pending_closes, self._open_video_count = ThreadPoolExecutor(1), deque[Future[None]](), 0

    def create_writers(self, source: Source) -> list[Writer]:
        tracks_path = self._directory / TRACKS_FILE if self._has_one_video else None
        writers: list[Writer] = [RecordWriter(self, source, tracks_path)]
        return [*writers, RenderWriter(self, source, self._options.segment)] if self._options.render else writers

    def append_records(self, source: Source, result: FrameResult) -> None:
        self._jsonl_file.append(json.dumps(result.to_json()).encode() + b"\n")
        if self._dataset:
            self._dataset.add_frame(source, result)
        if self._options.csv:
            if not self._csv_file:
                self._csv_file = AppendOnlyFile(self._directory / CSV_FILE)
                self._csv_file.append(encode_csv_header(result))
            self._csv_file.append(encode_csv_rows(result))

    def reserve_path(self, source: Source, suffix: str) -> Path:
        """Return an unused path that mirrors `source.relative_path` and ends in `suffix`, and create its directory."""
        segments = [segment for segment in source.relative_path.with_suffix("").parts if segment != ".."]
        while len(os.fsencode(segments[-1])) > MAX_STEM_BYTES:
            segments[-1] = segments[-1][:-1]
        name = self._names.reserve_name(str(Path("preview" if self._dataset else "", *segments)), suffix)
        self.file_names[source.name].append(name)
        (self._directory / name).parent.mkdir(parents=True, exist_ok=True)
        return self._directory / name

    def open_video(self, source: Source, suffix: str, first_result: FrameResult) -> Mp4Writer:
        # Waiting raises the errors of earlier closes, and bounds the number of open encoders.
        pending = self._pending_closes
        while pending and (pending[0].done() or len(pending) > self._open_video_count + 1):
            pending.popleft().result()
        self._open_video_count += 1
        return Mp4Writer(self.reserve_path(source, suffix), first_result.fps, *first_result.image.shape[1::-1])

    def close_video(self, video: Mp4Writer) -> None:
        self._open_video_count -= 1
        self._pending_closes.append(self._executor.submit(video.close))

    def close(self) -> None:
        """Close the shared files and wait for the videos, even if one of them fails."""
        with ExitStack() as stack, self._executor:
            for resource in (self._jsonl_file, self._csv_file, self._dataset):
                if resource:
                    stack.callback(resource.close)
            for future in self._pending_closes:
                stack.callback(future.result)


class RecordWriter:
    """Writes one source's results to the shared files, and its tracks to `tracks_path` or else NAME.tracks.txt."""

    def __init__(self, output: RunOutput, source: Source, tracks_path: Path | None) -> None:
        self._output, self._source, self._tracks_path = output, source, tracks_path
        self._tracks_file: AppendOnlyFile | None = None

    def write(self, result: FrameResult) -> None:
        self._output.append_records(self._source, result)
        if result.poses.track_ids is not None:
            if not self._tracks_file:
                path = self._tracks_path or self._output.reserve_path(self._source, f".{TRACKS_FILE}")
                self._tracks_file = AppendOnlyFile(path)
            self._tracks_file.append(format_mot_lines(result).encode())

    def close(self) -> None:
        if self._tracks_file:
            self._tracks_file.close()


class RenderWriter:
    """Draws one source's poses into an image or an MP4. A camera's video is split every `segment_seconds`."""

    def __init__(self, output: RunOutput, source: Source, segment_seconds: float) -> None:
        self._output, self._source, self._segment_seconds, self._start_time = output, source, segment_seconds, 0.0
        self._video: Mp4Writer | None = None

    def write(self, result: FrameResult) -> None:
        image, suffix = result.poses.draw(result.image), ".mp4"
        if result.time is None:
            return write_image(self._output.reserve_path(self._source, select_image_suffix(self._source, image)), image)
        if self._video and result.timestamp and result.time - self._start_time >= self._segment_seconds:
            self.close()
            suffix = f"_{result.timestamp:%Y%m%dT%H%M%SZ}.mp4"
        if not self._video:
            self._video, self._start_time = self._output.open_video(self._source, suffix, result), result.time
        self._video.write(image, result.time - self._start_time)

    def close(self) -> None:
        if self._video:
            self._output.close_video(self._video)
            self._video = None


def format_mot_lines(result: FrameResult) -> str:
    """Return a MOTChallenge line for each instance with a track id. That format counts frames and pixels from 1."""
    poses = result.poses
    assert poses.track_ids is not None
    return "".join(
        f"{result.frame + 1},{track_id},{x1 + 1:.2f},{y1 + 1:.2f},{x2 - x1:.2f},{y2 - y1:.2f},{score:.4f},-1,-1,-1\n"
        for track_id, (x1, y1, x2, y2), score in zip(poses.track_ids, poses.boxes, poses.scores, strict=True)
        if track_id != NO_TRACK
    )


def encode_csv_header(result: FrameResult) -> bytes:
    """Return the header line. The column names come from a placeholder instance, because `result` may have none."""
    skeleton = result.poses.skeleton
    poses = Poses(np.zeros((1, 4)), np.zeros(1), np.zeros(1, int), np.zeros((1, len(skeleton.names), 3)), skeleton)
    return _encode_csv([replace(result, poses=poses).to_rows()[0].keys()])


def encode_csv_rows(result: FrameResult) -> bytes:
    return _encode_csv(row.values() for row in result.to_rows())


def _encode_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(
        [escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue().encode(errors="backslashreplace")  # a file name need not be valid UTF-8
