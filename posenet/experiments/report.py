"""The report command: collecting runs or checkpoints into comparisons, and writing the report's four files."""

import contextlib
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from posenet.checkpoints.storage import require_same_network_source
from posenet.config.compose import Overrides, compose_config, get_override_name
from posenet.config.schema import PredictorSettings, ReportOptions, convert_settings
from posenet.errors import UserError, require_choice
from posenet.experiments.comparison import Comparison, Job, ModelEvaluator, Variant, build_tables, group_into_variants
from posenet.experiments.figures import render_html
from posenet.experiments.runs import JobRecord, ReportEntry, Run, load_job_records
from posenet.experiments.tables import to_csv, to_latex, to_markdown
from posenet.system.devices import select_device
from posenet.system.files import OutputManifest, lock_directory, reserve_directory, write_text
from posenet.training.data_options import resolve_model_data, resolve_run_data
from posenet.training.run_directory import BEST_CHECKPOINT, CONFIG_FILE, is_run_directory

REPORT_LOCK_FILE = ".report.lock"  # the directory may also be that of a run, which has a separate lock
# How each file starts. This identifies the reports of releases that wrote no manifest.
SIGNATURES = {
    "report.md": rb"## .*\s+### Variants and cost\s+\| variant \|",
    "report.tex": rb"\\begin\{table\*\}\\centering\s+\\caption\{.*\. Variants and cost\.\}",
    "report.csv": rb"table,variant,.*\bseeds\b",
    "report.html": rb"<!doctype html>\s+(?:<.*>\s+){1,4}<title>posenet report</title>",
}
SIGNATURE_BYTES = 2**16
UNTITLED_OPTIONS = ("seed", "row", "data.root")  # jobs that differ only in these belong to one comparison
DocumentWriter = Callable[[Mapping[str, str]], None]  # takes the text of each file, by suffix


def write_report(overrides: Overrides) -> None:
    """Score the runs or checkpoints that `overrides` name, write report.{md,tex,csv,html} and print the main tables."""
    settings = convert_settings(compose_config("report", overrides.exclude_group("data")), ReportOptions)
    if bool(settings.runs) == bool(settings.ckpt):
        raise UserError("Pass exactly one of runs=SWEEP_DIRECTORY and ckpt=BEFORE.pt,AFTER.pt.")
    evaluator, out = ModelEvaluator(str(select_device(settings.device))), settings.out or settings.runs
    with open_report(Path(out) if out else None, _identify_request(settings, overrides), settings.overwrite) as opened:
        output_directory, write_documents = opened
        comparisons = _collect_comparisons(settings, overrides, evaluator)
        sections = [(comparison, build_tables(comparison, evaluator)) for comparison in comparisons]
        titled_tables = [(comparison.title, tables) for comparison, tables in sections]
        documents = {
            "md": "\n".join(to_markdown(*section) for section in titled_tables),
            "tex": "\n".join(to_latex(*section) for section in titled_tables),
            "csv": to_csv(titled_tables),
            "html": render_html(sections, evaluator),
        }
        write_documents(documents)
    print("\n".join(to_markdown(title, tables[:2]) for title, tables in titled_tables))
    print(f"Written to {output_directory / 'report.html'}, and as .md, .csv and .tex in the same directory.")
    if not any(comparison.scored_variants for comparison in comparisons):
        first = comparisons[0].variants[0]
        raise UserError(f"No variant could be scored. The first is {first.name}: {first.problems[0]}")


def _identify_request(settings: ReportOptions, overrides: Overrides) -> str:
    """Return a digest of the overrides that determine the content, or "" if the report is written into `runs`."""
    if settings.runs and Path(settings.out or settings.runs).resolve() == Path(settings.runs).resolve():
        return ""
    return hashlib.sha256(ascii(sorted(overrides.exclude("out", "overwrite").strings)).encode()).hexdigest()


def _collect_comparisons(settings: ReportOptions, overrides: Overrides, evaluator: ModelEvaluator) -> list[Comparison]:
    if settings.runs:
        for name in PredictorSettings.__struct_fields__:
            if name != "device" and overrides.select_group(name).strings:
                raise UserError(f"{name}= requires ckpt=. With runs=, each run is scored with its stored settings.")
        comparisons = ResultCollector(Path(settings.runs), overrides.select_group("data"), evaluator).list_comparisons()
    else:
        comparisons = [_compare_checkpoints(settings, overrides, evaluator)]
    if settings.baseline:
        names = [variant.name for comparison in comparisons for variant in comparison.variants]
        require_choice("baseline", settings.baseline, names)
        for comparison in comparisons:
            comparison.variants.sort(key=lambda variant: variant.name != settings.baseline)
    return comparisons


def _compare_checkpoints(settings: ReportOptions, overrides: Overrides, evaluator: ModelEvaluator) -> Comparison:
    """Score each `ckpt` on the data in `overrides`, or else on that of the last one that is in a run directory."""
    paths, variants = [*map(Path, settings.ckpt)], []
    last_run_model = next((path for path in reversed(paths) if is_run_directory(path.parent)), None)
    data = resolve_model_data(last_run_model, overrides)
    for path in dict.fromkeys(paths):
        if not path.is_file():
            raise UserError(f"ckpt={path}: there is no checkpoint file at that path.")
        entry = ReportEntry(path, settings, data)
        evaluator.load_table(entry)  # outside `try`, so that invalid data stops the report
        try:
            evaluator.score_model(entry)
            variants.append(Variant(str(path), [entry]))
        except UserError as error:
            variants.append(Variant(str(path), problems=[str(error)]))
    return Comparison("Checkpoints", variants)


@dataclass(frozen=True)
class ResultCollector:
    """Finds the runs under `directory`, and determines which of them can be scored."""

    directory: Path
    data_overrides: Overrides
    evaluator: ModelEvaluator

    def list_comparisons(self) -> list[Comparison]:
        """Return one comparison per experiment and set of overrides, one of other jobs, and one of all other runs."""
        records, by_title = load_job_records(self.directory), defaultdict(list)
        for record in records:
            overrides = " ".join(text for text in record.options if get_override_name(text) not in UNTITLED_OPTIONS)
            title = f"{record.experiment.title} ({overrides})".removesuffix(" ()") if record.experiment else "Sweep"
            by_title[title].append(record)
        comparisons = [self._compare_jobs(title, by_title[title]) for title in sorted(by_title)]
        directories = {path.parent for path in self.directory.rglob(CONFIG_FILE) if is_run_directory(path.parent)}
        if others := sorted(directories - {self.directory / record.folder for record in records if record.folder}):
            title = "Runs that no job of the sweep names" if records else "Runs"
            comparisons.append(Comparison(title, group_into_variants([*map(self._inspect_run, others)])))
        if not comparisons:
            raise UserError(f"runs={self.directory} contains no runs. Pass the directory that was the sweep's out=.")
        return comparisons

    def _compare_jobs(self, title: str, records: list[JobRecord]) -> Comparison:
        if (experiment := records[0].experiment) is None:
            return Comparison(title, group_into_variants([*map(self._inspect_job, records)]))
        jobs = []
        for row in dict.fromkeys([*experiment.rows, *(record.row for record in records)]):
            row_jobs = [self._inspect_job(record) for record in records if record.row == row]
            jobs += row_jobs or [Job(row, None, "not run")]
        published = experiment.published if all(record.is_as_published for record in records) else {}
        return Comparison(title, group_into_variants(jobs), published, experiment.published_note)

    def _inspect_job(self, record: JobRecord) -> Job:
        job = self._inspect_run(self.directory / record.folder) if record.folder else Job("", None, "not run")
        row = record.row or ("" if job.run else " ".join(record.options))
        return job._replace(row=row, problem=f"failed: {record.error}" if record.error else job.problem)

    def _inspect_run(self, directory: Path) -> Job:
        """Return the run in `directory`, with the reason if it cannot be scored."""
        try:
            run = Run.from_directory(directory)
            require_same_network_source(directory, run.provenance, run.settings.network)
            if len(run.history) < run.settings.epochs:
                return Job("", run, f"is unfinished: {len(run.history)} of {run.settings.epochs} epochs")
        except UserError as error:
            return Job(directory.name, None, str(error))
        if not run.is_finished:
            return Job("", run, f"has no {BEST_CHECKPOINT}")
        try:
            run = replace(run, data=resolve_run_data(directory, self.data_overrides))
            table = self.evaluator.load_table(run)
        except UserError as error:
            return Job("", run, f"is not scored. If its data have moved, pass data=PATH. {error}")
        if run.inputs is None or run.inputs.fingerprints["val"] == table.fingerprint:
            return Job("", run, is_scored=True)
        if self.data_overrides.strings:
            return Job("", run, "is scored on other data than it was validated on", is_scored=True)
        return Job("", run, "is not scored: its validation data have changed. Pass data=PATH to score it anyway")


def require_replaceable_report(directory: Path) -> None:
    """Raise UserError if writing a report into `directory` would replace a file that posenet did not write."""
    _get_manifest(directory).require_replaceable()


@contextlib.contextmanager
def open_report(directory: Path | None, request: str, overwrite: bool) -> Iterator[tuple[Path, DocumentWriter]]:
    """Lock `directory`, or a new one under runs/report, and yield it with the function that writes the files.

    `request` identifies the options. It is empty for the report of the runs in `directory` itself, which can always be
    computed again. Several sweeps may finish there concurrently, so that report waits for the lock.
    """
    with (
        reserve_directory(directory, "report") as output_directory,
        lock_directory(output_directory, REPORT_LOCK_FILE, wait=not request),
    ):
        manifest = _get_manifest(output_directory)
        manifest.require_replaceable()
        if request and manifest.get_request() not in ("", request) and manifest.list_existing_files() and not overwrite:
            raise UserError(
                f"{output_directory} contains a report with other options. Choose another out=, or add overwrite=true."
            )

        def write_documents(documents: Mapping[str, str]) -> None:
            manifest.require_replaceable()  # again, since scoring can take hours
            try:
                for suffix, text in documents.items():
                    write_text(output_directory / f"report.{suffix}", text)
            finally:
                manifest.record(request)

        yield output_directory, write_documents


def _get_manifest(directory: Path) -> OutputManifest:
    return OutputManifest(directory, "report", list(SIGNATURES), _has_report_signature)


def _has_report_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(SIGNATURES[path.name], file.read(SIGNATURE_BYTES)))
