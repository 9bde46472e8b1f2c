"""Multi-person pose estimation."""

import posenet.system  # noqa: F401 - before anything else imports OpenCV
from posenet.api import PoseModel, evaluate, export, load, train
from posenet.errors import UserError
from posenet.structures.poses import Poses
from posenet.video.results import FrameResult

__all__ = ["FrameResult", "PoseModel", "Poses", "UserError", "evaluate", "export", "load", "train"]
