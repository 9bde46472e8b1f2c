"""Starting a run or resuming one, without overwriting or mixing the results in its run directory."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from omegaconf import DictConfig

from posenet.checkpoints.storage import load_checkpoint, save_checkpoint
from posenet.checkpoints.versions import describe_other_source
from posenet.config import compose
from posenet.config.compose import Overrides
from posenet.data.files import reuse_parsed_files
from posenet.data.leaks import write_trained_digests
from posenet.errors import UserError
from posenet.structures.model_info import ImageRecord
from posenet.system.files import create_output_directory, hold_lock_file, quote_shell_path, require_empty_directory
from posenet.training import distributed, run_directory
from posenet.training.builder import RunBuilder, build_trainer
from posenet.training.config import build_train_settings
from posenet.training.data_options import apply_data_overrides, expand_data_options
from posenet.training.inputs import TrainingData, WeightFiles, read_inputs, require_resumable_source
from posenet.training.run_directory import BEST_CHECKPOINT, LAST_CHECKPOINT, History, RunInputs, load_run_config
from posenet.training.trainer import DivergenceError, Trainer

# The stored weights and optimiser state depend on the first line's options, and the held-out images on the second's.
IMMUTABLE_OPTIONS = (
    *("family", "scale", "backbone", "neck", "head", "blocks", "freeze", "optimizer.name", "box_loss.name", "terms"),
    *("data.val_share", "data.val_seed"),
)
SCORING_OPTIONS = ("nms", "conf", "imgsz")  # with the validation data, these determine a checkpoint's metrics
AP_TOLERANCE = 1e-3  # rounding differences between devices
VALIDATION_PREFIXES = ("val/", "pose/", "box/", run_directory.INITIAL_PREFIX)


@dataclass(frozen=True)
class TrainingRun:
    """A finished run. `history` has one dictionary for each epoch, as in metrics.jsonl."""

    folder: Path
    history: History

    @property
    def best(self) -> Path:
        return self.folder / BEST_CHECKPOINT

    @property
    def last(self) -> Path:
        return self.folder / LAST_CHECKPOINT

    def __repr__(self) -> str:
        return f"TrainingRun({str(self.folder)!r}, {len(self.history)} epochs)"


def train_model(overrides: Overrides) -> TrainingRun:
    """Train a new run, or the remaining epochs of the run that `resume=` names."""
    if path := overrides.get_path("resume"):
        directory = path.parent if path.suffix == ".pt" and not path.is_dir() else path
        config = build_resumed_config(directory, overrides)
        with distributed.join_process_group(str(config.device)), _lock_on_rank_zero(directory):
            return resume_run(directory, config)
    with contextlib.ExitStack() as stack:
        with reuse_parsed_files():
            builder = RunBuilder(overrides)
            device, out = str(builder.config.device), Path(str(builder.config.out)) if builder.config.out else None
            stack.enter_context(distributed.join_process_group(device))
            _require_unused_directory(out)
            distributed.select_local_device(device)  # rejects an invalid device before the data is read
            data, inputs = builder.load_inputs()
        config, is_rank_zero = builder.config, distributed.get_rank() == 0
        trainer = build_trainer(build_train_settings(config), data, weights=builder.weights)
        directory = create_output_directory(out, "train", config.choices.model) if is_rank_zero else Path()
        directory = distributed.gather_values(directory)[0]
        stack.enter_context(_lock_on_rank_zero(directory))
        if is_rank_zero:
            _require_unused_directory(directory)  # another run may have started there since the first check
        return _run_trainer(trainer, directory, config, inputs)


def _require_unused_directory(directory: Path | None) -> None:
    """Require `directory` to be empty, or to contain only the inputs.json of a run killed before config.yaml."""
    names = [path.name for path in directory.glob("[!.]*")] if directory else []
    with contextlib.suppress(UserError):  # another program's inputs.json
        if directory and names == [run_directory.INPUTS_FILE] and run_directory.load_inputs(directory):
            return
    require_empty_directory(directory, f"continue a run there with resume={quote_shell_path(directory or Path())}")


def _run_trainer(trainer: Trainer, directory: Path, config: DictConfig, inputs: RunInputs) -> TrainingRun:
    distributed.gather_values(None)  # barrier: every rank has read the directory
    if not distributed.get_rank():
        run_directory.save_run(directory, config, replace(inputs, provenance=trainer.info.provenance))
        write_trained_digests(directory, trainer.info.trained_images or ImageRecord())
    print(f"run:     {directory}")
    try:
        history = trainer.run(directory)
    except BaseException as error:
        if not isinstance(error, DivergenceError):  # whose message has its own hint
            resume_override = f"resume={quote_shell_path(directory)}"
            print(f"{len(trainer.history)} epochs are stored. Continue with: {resume_override}", flush=True)
        raise
    if "pose/AP" in (best := run_directory.find_best_epoch(history)):
        print(f"Best pose AP {best['pose/AP']:.4f} (AP50 {best['pose/AP50']:.4f}), at epoch {best['epoch']}.")
        if "val/skipped_images" in best:
            print(f"Not scored: {best['val/skipped_images']} bad images.")
        print(f"Evaluate or export it with: ckpt={quote_shell_path(directory / BEST_CHECKPOINT)}")
    return TrainingRun(directory, history)


def _lock_on_rank_zero(directory: Path) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if distributed.get_rank() else hold_lock_file(directory)


def build_resumed_config(directory: Path, overrides: Overrides) -> DictConfig:
    """Return the stored config with `overrides` applied. Reject overrides that the stored state cannot follow."""
    config = load_run_config(directory)
    stored_values = dict(compose.iterate_dotted_items(compose.to_resolved_dict(config)))
    if (out := overrides.get_path("out")) and out.resolve() != directory.resolve():
        raise UserError(f"out={out} differs from resume={directory}. Omit out=, or copy the run directory first.")
    overrides = expand_data_options(overrides.exclude("resume", "out", "plugins"))
    for override in overrides.strings:
        group, choice = compose.get_override_name(override), compose.parse_override_value(override)
        if compose.is_group_override(override, overrides) and not _is_stored_choice(group, choice, config):
            raise UserError(f"{directory} has {group}={config.choices.get(group)}. {group}={choice} needs a new run.")
    apply_data_overrides(directory, config, overrides)
    compose.apply_value_overrides(config, overrides.exclude_group("data"))
    values = dict(compose.iterate_dotted_items(compose.to_resolved_dict(config)))
    for key in IMMUTABLE_OPTIONS:
        if values.get(key) != stored_values.get(key):
            raise UserError(f"{key} cannot change when {directory} is resumed. Start a new run.")
    run_directory.make_paths_absolute(config)
    return config


def _is_stored_choice(group: str, choice: str | list[str], config: DictConfig) -> bool:
    if group != "term":
        return bool(choice == config.choices.get(group))
    stored_terms = compose.list_terms(config.choices.get("term"))
    return compose.list_terms(choice) == stored_terms or choice in stored_terms  # the others may be derived


def resume_run(
    directory: Path,
    config: DictConfig,
    device: str | None = None,
    loaded: tuple[TrainingData, RunInputs] | None = None,
    weights: WeightFiles | None = None,
) -> TrainingRun:
    """Train the remaining epochs in `directory`, whose lock the caller holds. `loaded` and `weights` avoid rereads."""
    settings, stored_settings = build_train_settings(config), build_train_settings(load_run_config(directory))
    checkpoint, stored = find_resume_checkpoint(directory), run_directory.load_inputs(directory)
    weights, init = weights or WeightFiles(), settings.init
    if checkpoint and init != stored_settings.init and not _is_stored_init(init, stored):
        raise UserError(f"{directory} started from other weights, so init cannot change. Omit it, or start a new run.")
    if checkpoint and stored and stored.provenance:
        require_resumable_source(directory, stored.provenance, settings)
        if difference := describe_other_source(stored.provenance):
            print(f"resume:  {difference}")
    # After the first epoch, `init` is read only to fingerprint it for a run that has no inputs.json.
    needs_init = not checkpoint or (not stored and init and Path(init).is_file())
    held_out, version = (stored.held_out, stored.first_version) if stored else (None, 2)
    input_settings = settings if needs_init else replace(settings, init=None)
    data, inputs = loaded or read_inputs(input_settings, held_out, version, weights)
    trainer = build_trainer(replace(settings, device=device or settings.device), data, checkpoint, weights)
    if checkpoint:
        _require_resumable_epoch(directory, len(trainer.history), settings.epochs)
        has_changed = any(getattr(settings, name) != getattr(stored_settings, name) for name in SCORING_OPTIONS) or any(
            stored and stored.fingerprints[name] != inputs.fingerprints[name] for name in ("val", "skeleton")
        )
        was_scored = any("pose/AP" in row for row in trainer.history)
        if was_scored and (has_changed or not stored or not (directory / BEST_CHECKPOINT).exists()):
            reselect_best_checkpoint(directory, trainer, only_if_ap_differs=not has_changed)
    return _run_trainer(trainer, directory, config, merge_inputs(stored, inputs) if stored and checkpoint else inputs)


def find_resume_checkpoint(directory: Path) -> Path | None:
    """Return last.pt, or None for a run that stopped in its first epoch. Reject a run whose last.pt is lost."""
    history, best = run_directory.read_history(directory), directory / BEST_CHECKPOINT
    if (directory / LAST_CHECKPOINT).exists():
        return directory / LAST_CHECKPOINT
    # A run that is killed while it saves its first epoch leaves best.pt and an empty metrics.jsonl.
    if history or (best.exists() and not (directory / run_directory.HISTORY_FILE).exists()):
        raise UserError(
            f"{directory} has results but no {LAST_CHECKPOINT}, and a restart would overwrite them. Restore "
            f"{LAST_CHECKPOINT}, or start a new run from its weights: init={quote_shell_path(best)}"
        )
    return None


def _is_stored_init(init: str | None, stored: RunInputs | None) -> bool:
    return bool(init and (not stored or run_directory.fingerprint_file(Path(init)) == stored.fingerprints.get("init")))


def _require_resumable_epoch(directory: Path, checkpoint_epoch: int, epoch_count: int) -> None:
    if (logged_epoch := len(run_directory.read_history(directory))) > checkpoint_epoch:
        raise UserError(
            f"{directory / LAST_CHECKPOINT} is from epoch {checkpoint_epoch}, but the run reached epoch "
            f"{logged_epoch}, whose results would be overwritten. Restore the latest {LAST_CHECKPOINT}, or start a "
            f"new run with init={quote_shell_path(directory / BEST_CHECKPOINT)}"
        )
    if checkpoint_epoch > epoch_count:
        raise UserError(f"{directory} has already finished {checkpoint_epoch} epochs. Increase epochs={epoch_count}.")


def merge_inputs(stored: RunInputs, current: RunInputs) -> RunInputs:
    """Return a resumed run's inputs. A changed input's fingerprint becomes `OLD+NEW`, which matches neither version."""
    fingerprints = stored.fingerprints | current.fingerprints
    for name, label in (("train", "training data"), ("teacher", "teacher")):
        old, new = stored.fingerprints.get(name), current.fingerprints.get(name, "")
        if (old or "").rpartition("+")[2] != new:
            print(f"resume:  the {label} changed. The remaining epochs use the new version.")
            fingerprints[name] = f"{run_directory.fingerprint_values(old)}+{new}"
        elif old:
            fingerprints[name] = old
    return RunInputs(fingerprints, current.held_out, first_version=stored.first_version)


def reselect_best_checkpoint(directory: Path, trainer: Trainer, only_if_ap_differs: bool) -> None:
    """Rename the earlier validation metrics to `former/*`, rescore best.pt and last.pt, and keep the better as best."""
    history, last, candidates = trainer.history, load_checkpoint(directory / LAST_CHECKPOINT), []
    if (directory / BEST_CHECKPOINT).exists():
        best, best_row = load_checkpoint(directory / BEST_CHECKPOINT), run_directory.find_best_epoch(history)
        scores = trainer.validate(best.network)
        if only_if_ap_differs and abs(scores["pose/AP"] - best_row["pose/AP"]) < AP_TOLERANCE:
            return
        candidates.append((scores | {"epoch": best_row["epoch"]}, best))
    candidates.append((trainer.validate(last.network) | {"epoch": history[-1]["epoch"]}, last))
    scores, best = max(candidates, key=lambda candidate: candidate[0]["pose/AP"])
    rows = [{f"former/{k}" if k.startswith(VALIDATION_PREFIXES) else k: row[k] for k in row} for row in history]
    trainer.history = run_directory.merge_scores(rows, scores)
    print(
        f"resume:  earlier scores no longer apply, and are kept as former/*. After rescoring, "
        f"{BEST_CHECKPOINT} is epoch {scores['epoch']}, with pose AP {scores['pose/AP']:.4f}."
    )
    if not distributed.get_rank():
        state = (last.training or {}) | {"history": trainer.history}
        for name, checkpoint, training in ((BEST_CHECKPOINT, best, None), (LAST_CHECKPOINT, last, state)):
            info = checkpoint.info.with_imgsz(trainer.settings.imgsz)  # the size at which it was scored
            save_checkpoint(directory / name, dataclasses.replace(checkpoint, info=info, training=training))
