"""Published keypoint layouts: COCO, CrowdPose and COCO-WholeBody (Jin et al., 2020).

COCO-WholeBody's names, flip pairs and sigmas are those of MMPose 1.3.2's `coco_wholebody.py`.
"""

from typing import NamedTuple


class Preset(NamedTuple):
    title: str
    names: tuple[str, ...]
    edges: tuple[tuple[int, int], ...]
    sigmas: tuple[float, ...]
    flip: tuple[int, ...]


SIDES = ("left", "right")
COCO_PAIRS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_NAMES = ("nose", *(f"{side}_{name}" for name in COCO_PAIRS for side in SIDES))
COCO_SIGMAS = (0.026, *(sigma for sigma in (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089) for _ in SIDES))
COCO_EDGES = (
    (15, 13), (13, 11), (16, 14), (14, 12), (11, 12), (5, 11), (6, 12), (5, 6), (5, 7), (6, 8),
    (7, 9), (8, 10), (1, 2), (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6),
)  # fmt: skip
COCO_FLIP = (0, *(index + (1 if index % 2 else -1) for index in range(1, 17)))

CROWDPOSE_NAMES = (*COCO_NAMES[5:], "head", "neck")
CROWDPOSE_SIGMAS = (*COCO_SIGMAS[5:], 0.079, 0.079)
CROWDPOSE_EDGES = (*((a - 5, b - 5) for a, b in COCO_EDGES if min(a, b) >= 5), (12, 13), (13, 0), (13, 1))
CROWDPOSE_FLIP = (*(index ^ 1 for index in range(12)), 12, 13)

# COCO-WholeBody appends the feet, the face, the left hand and the right hand to COCO's keypoints.
FACE_START, LEFT_HAND_START, RIGHT_HAND_START = 23, 91, 112
FINGERS = ("thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger")
HAND_NAMES = ("hand_root", *(f"{finger}{number}" for finger in FINGERS for number in range(1, 5)))
WHOLEBODY_NAMES = (
    *COCO_NAMES,
    *(f"{side}_{name}" for side in SIDES for name in ("big_toe", "small_toe", "heel")),
    *(f"face-{index}" for index in range(68)),
    *(f"{side}_{name}" for side in SIDES for name in HAND_NAMES),
)
FOOT_SIGMAS = (68, 66, 66, 92, 94, 94)  # in thousandths, as are the next two
FACE_SIGMAS = (
    42, 43, 44, 43, 40, 35, 31, 25, 20, 23, 29, 32, 37, 38, 43, 41, 45, 13, 12, 11, 11, 12, 12, 11, 11, 13, 15,
    9, 7, 7, 7, 12, 9, 8, 16, 10, 17, 11, 9, 11, 9, 7, 13, 8, 11, 12, 10, 34,
    8, 8, 9, 8, 8, 7, 10, 8, 9, 9, 9, 7, 7, 8, 11, 8, 8, 8, 10, 8,
)  # fmt: skip
HAND_SIGMAS = (29, 22, 35, 37, 47, 26, 25, 24, 35, 18, 24, 22, 26, 17, 21, 21, 32, 20, 19, 22, 31)
WHOLEBODY_SIGMAS = (*COCO_SIGMAS, *(sigma / 1000 for sigma in FOOT_SIGMAS + FACE_SIGMAS + 2 * HAND_SIGMAS))
FACE_FLIP = (
    *range(16, -1, -1), *range(26, 16, -1), *range(27, 31), *range(35, 30, -1),  # jaw, brows, nose
    45, 44, 43, 42, 47, 46, 39, 38, 37, 36, 41, 40,  # eyes
    *range(54, 47, -1), *range(59, 54, -1), *range(64, 59, -1), 67, 66, 65,  # lips
)  # fmt: skip
WHOLEBODY_FLIP = (
    *(*COCO_FLIP, 20, 21, 22, 17, 18, 19),
    *(FACE_START + index for index in FACE_FLIP),
    *range(RIGHT_HAND_START, RIGHT_HAND_START + len(HAND_NAMES)),
    *range(LEFT_HAND_START, RIGHT_HAND_START),
)
WHOLEBODY_EDGES = (
    *(*COCO_EDGES, (15, 17), (15, 18), (15, 19), (16, 20), (16, 21), (16, 22)),
    *(
        (root if offset % 4 == 1 else root + offset - 1, root + offset)
        for root in (LEFT_HAND_START, RIGHT_HAND_START)
        for offset in range(1, len(HAND_NAMES))
    ),
)

PRESETS = {
    "coco": Preset("COCO", COCO_NAMES, COCO_EDGES, COCO_SIGMAS, COCO_FLIP),
    "crowdpose": Preset("CrowdPose", CROWDPOSE_NAMES, CROWDPOSE_EDGES, CROWDPOSE_SIGMAS, CROWDPOSE_FLIP),
    "wholebody": Preset("COCO-WholeBody", WHOLEBODY_NAMES, WHOLEBODY_EDGES, WHOLEBODY_SIGMAS, WHOLEBODY_FLIP),
}
