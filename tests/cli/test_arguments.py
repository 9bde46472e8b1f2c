import signal

import pytest

from posenet.cli.arguments import parse_command_line
from posenet.cli.main import COMMAND_FUNCTIONS
from posenet.errors import UserError
from posenet.system.files import open_output_directory
from tests.support import build_settings, get_error_message, run_command


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        "--source=rtsp://admin:hunter2@127.0.0.1/1",
        "--source rtsp://admin:hunter2@127.0.0.1/1",
        "-s rtsp://127.0.0.1/1?pw=hunter2",
        "src=rtsp://admin:hunter2@127.0.0.1/1",
        "+source=rtsp://admin:hunter2@127.0.0.1/1",
        "source=rtsp://127.0.0.1/1 rtsp://127.0.0.1/1?pw=hunter2",
        "ckpt=http://127.0.0.1/best.pt?token=hunter2 source=0",
        "source=admin:hunter2@127.0.0.1/1 cnf=0.5",
        "source=127.0.0.1/1?pw=hunter2 cnf=0.5",
        "--password=hunter2",
        "url=http://admin:hunter2@127.0.0.1/video?channel=1&p=hunter2",
    ],
)
def test_error_for_misplaced_url_omits_password(arguments, capsys):
    message = get_error_message("predict", *arguments.split())
    assert "hunter2" not in message + "".join(capsys.readouterr())


def test_sweep_does_not_split_existing_path_at_comma(tmp_path):
    for name in ("a,b.pt", "c.pt"):
        (tmp_path / name).touch()
    assert parse_command_line("evaluate", ["-m", "ckpt=a,b.pt,c.pt"]).overrides == ["ckpt='a,b.pt','c.pt'"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("+techer=a.pt", "no option techer"),
        ("+head.name=foo", "head"),
        ("++head.name=foo", "head=foo is not known"),
        ("+optimizer.rate=1", "rate"),
        ("+data.fil=a.yaml", "fil"),
        ("+dwr.site=backbone.p3", "dwr is disabled"),
        ("data=absent.yaml", "no file or directory"),
    ],
)
def test_unused_or_invalid_override_is_rejected(override, expected, tiny_options):
    assert expected in get_error_message("train", *tiny_options, override, "out=run")


@pytest.mark.parametrize(
    "override",
    [
        *("optimizer.lr=inf", "optimizer.lr=nan", "optimizer.lr=1e30", "optimizer.weight_decay=1e30"),
        *("optimizer.nominal_batch=100000", "optimizer.max_gradient_norm=nan", "schedule.warmup_epochs=1e300"),
        *("schedule.warmup_bias_lr=inf", "average.ramp_steps=inf", "loaded.lr_share=1e30", "gains.pose=1e30"),
        *("loss_sigmas=inf", "epochs=1000000000000", "batch=1000000", "workers=100000"),
    ],
)
def test_non_finite_and_oversized_training_settings_are_rejected_by_name(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        build_settings(override)


@pytest.mark.parametrize("overrides", ["seed=range(4000000000)", "seed=range(5001) box_loss=ciou,siou"])
def test_sweep_over_job_limit_is_rejected_before_expansion(overrides):
    assert "limit of 10,000 jobs" in get_error_message("train", "-m", *overrides.split())


def test_added_option_is_accepted_if_interpolated():
    assert build_settings("+side=96", "imgsz=${side}").imgsz == 96


def test_locked_output_directory_is_rejected(tmp_path):
    with open_output_directory(tmp_path / "out", "predict", "name", "wait"):
        for command, override in (("evaluate", "overwrite=true"), ("predict", "source=0")):
            assert "Another process is writing" in get_error_message(command, "ckpt=a.pt", override, "out=out")


def test_sighup_exits_with_130_unless_ignored(monkeypatch):
    monkeypatch.setitem(COMMAND_FUNCTIONS, "report", lambda _: signal.raise_signal(signal.SIGHUP))
    original_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="130"):
            run_command("report")
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        run_command("report")
    finally:
        signal.signal(signal.SIGHUP, original_handler)
