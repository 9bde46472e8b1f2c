"""The predict command: pipelines with file writers, progress bars and summary.json."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from tqdm import tqdm

from posenet.config.schema import PredictOptions
from posenet.errors import UserError
from posenet.inference.predictor import load_predictor
from posenet.system.files import write_text
from posenet.video.metrics import read_ground_truth, score_tracks
from posenet.video.pipeline import Pipeline, PipelineEvent, build_pipeline, run_pipelines
from posenet.video.results import FrameResult, Statistics
from posenet.video.scheduler import SourceEnd, SourceFailure
from posenet.video.sources import Source, resolve_sources
from posenet.video.writers import TRACKS_FILE, RunOutput


def run_prediction(options: PredictOptions, output_directory: Path) -> None:
    """Write the results of every source to `output_directory`, and then raise UserError if any source failed."""
    skipped_paths: dict[Path, str] = {}
    groups = resolve_sources(options.source, skipped_paths, options.stream.every)
    sources = [source for group in groups for source in group]
    ground_truth = _load_ground_truth(sources, options)
    predictor = load_predictor(options, Path(options.ckpt or ""))
    output = RunOutput(output_directory, options, sources, predictor.backend.info)
    run_statistics, source_statistics = Statistics(), dict[str, Statistics]()
    # The sources that have not been read to their ends. The cause is empty while one is in progress.
    unfinished, failures, abort_reason = {source.name: "" for source in sources}, dict[str, str](), ""

    def create_pipeline(source: Source) -> Pipeline:
        pipeline = build_pipeline(predictor, options.stream, source, output.create_writers(source))
        if source.type != "image":
            source_statistics[source.name] = pipeline.statistics
        return pipeline

    try:
        with closing(output), closing(run_pipelines(predictor, groups, options.stream, create_pipeline)) as events:
            incomplete = dict.fromkeys(unfinished, "the run is in progress or was killed")
            _write_summary(output_directory, {"complete": False, "incomplete": incomplete})
            for event in _show_progress(events, len(sources), options.stream.max_frames):
                if isinstance(event, FrameResult):
                    run_statistics.add_result(event)
                elif isinstance(event, SourceFailure):
                    failures[event.source.name] = str(event.error)
                elif event.has_unread_frames:
                    unfinished[event.source.name] = "max_frames was reached"
                else:
                    del unfinished[event.source.name]
    except KeyboardInterrupt:  # also raised for SIGTERM and SIGHUP
        abort_reason = "the run was interrupted"
        raise
    except BaseException as error:
        abort_reason = f"the run failed with {getattr(error, 'strerror', None) or type(error).__name__}"
        raise
    finally:
        totals = run_statistics.to_json()
        if ground_truth is not None and run_statistics.frame_count:
            totals |= score_tracks(ground_truth, output_directory / TRACKS_FILE, run_statistics.frame_count)
        incomplete = {name: cause or abort_reason for name, cause in unfinished.items()} | failures
        details = {
            "sources": {
                name: {"complete": name not in incomplete, **statistics.to_json(), "files": output.file_names[name]}
                for name, statistics in source_statistics.items()
            },
            "incomplete": incomplete,
            "failures": list(failures.values()),
            "passed_over": {str(path): reason for path, reason in skipped_paths.items()},
        }
        _write_summary(output_directory, {"complete": not (incomplete or abort_reason), **totals, **details})
        if run_statistics.frame_count:
            note = f" (incomplete: {abort_reason})" if abort_reason else ""
            print(f"{_format_statistics(totals)}\nWritten to {output_directory}{note}")
    if failures:
        prefix = f"{len(failures)} of {len(sources)} sources failed. The first error: "
        raise UserError((prefix if len(sources) > 1 else "") + next(iter(failures.values())))


def _load_ground_truth(sources: Sequence[Source], options: PredictOptions) -> np.ndarray | None:
    if not options.ground_truth:
        return None
    if not (options.stream.track and [source.type for source in sources] == ["video"]):
        raise UserError("ground_truth= requires track=true, and one video file as source=.")
    if options.stream.every > 1:
        raise UserError(f"ground_truth= scores every frame. Remove every={options.stream.every}.")
    return read_ground_truth(Path(options.ground_truth), options.ground_truth_class)


def _show_progress(
    events: Iterator[PipelineEvent], source_count: int, max_frames: int | None
) -> Iterator[PipelineEvent]:
    """Yield `events`, and print failures and progress. The frame bar has a total if every video states its length."""
    frame_counts: dict[str, int | None] = {}
    with (
        tqdm(total=source_count, unit="source", leave=False, disable=source_count == 1 or None) as source_bar,
        tqdm(unit="frame", leave=False, disable=None, delay=0.5) as frame_bar,
    ):
        for event in events:
            yield event
            if isinstance(event, SourceEnd):
                source_bar.update()
            elif isinstance(event, SourceFailure) and source_count > 1:
                tqdm.write(f"failed: {event.error}", file=sys.stderr)
            elif isinstance(event, FrameResult) and event.time is not None:
                if event.source not in frame_counts:
                    frame_counts[event.source] = min(filter(None, (event.total_frames, max_frames)), default=None)
                    frame_bar.total = sum(filter(None, frame_counts.values())) if all(frame_counts.values()) else None
                frame_bar.update()


def _write_summary(output_directory: Path, content: Mapping[str, object]) -> None:
    write_text(output_directory / "summary.json", json.dumps(content, indent=2) + "\n")


def _format_statistics(statistics: Mapping[str, float | None]) -> str:
    rows = {name.replace("_", " "): round(value, 3) for name, value in statistics.items() if value is not None}
    return "\n".join(f"{name:<27}{value:>10}" for name, value in rows.items())
