import shutil

import numpy as np
import pytest

from posenet.errors import UserError
from posenet.structures.presets import COCO_NAMES
from posenet.structures.skeleton import COCO_SKELETON
from tests.data.label_files import load_path, make_box, make_point, write_frames, write_labelme
from tests.support import edit_json


@pytest.mark.parametrize(
    ("box_groups", "point_groups"), [((4, 2), (4, 2)), ((None, None), (None, None)), ((None, None), (4, 2))]
)
def test_points_are_assigned_to_boxes_by_group_id_or_containment(tmp_path, box_groups, point_groups):
    first, second = point_groups
    shapes = [
        make_point("tail", 20, group=first),
        make_point("head", 10, group=first, difficult=True),
        make_point("Head", 70, group=second),
    ]
    directory = write_labelme(
        tmp_path, [*shapes, make_box("rat", 5, box_groups[0]), make_box("cat", 50, box_groups[1])], []
    )
    write_frames(directory, 3)
    split = load_path(directory / "0.json")
    table = split.table
    assert (table.skeleton.names, table.class_names, len(table.image_ids)) == (("head", "tail"), ("cat", "rat"), 2)
    assert table.keypoints.tolist() == [[[10, 20, 1], [20, 20, 2]], [[70, 20, 2], [0, 0, 0]]]
    assert (table.classes.tolist(), table.boxes_xywh[1].tolist()) == ([1, 0], [50, 10, 30, 40])
    assert "2.png: it has no JSON file" in split.describe()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([make_point("head", 10), make_point("head", 70)], "one instance has head twice"),
        (
            [make_point("head", 30), make_box("rat", 5), make_box("rat", 20)],
            "head has no group ID, and is inside 2 boxes",
        ),
        ([make_point("head", 30, group=1), make_box("rat", 5, 1), make_box("rat", 20, 1)], "group 1 has two boxes"),
        ([make_point("head", 70, group=1), make_box("rat", 5, 1)], "all keypoints of group 1 are outside its box"),
        ([make_point("head", 70), make_box("rat", 5)], "all keypoints of rat are outside its box"),
    ],
)
def test_ambiguous_grouping_is_an_error(tmp_path, shapes, message):
    with pytest.raises(UserError, match=rf"0\.json: {message}"):
        load_path(write_labelme(tmp_path, shapes))


def test_splits_share_keypoint_names_in_preset_order(tmp_path):
    write_labelme(tmp_path / "train", [make_point(name, 10 + x) for x, name in reversed(list(enumerate(COCO_NAMES)))])
    write_labelme(tmp_path / "val", [make_point("left_eye", 10), make_point("nose", 30)])
    train, val = (load_path(tmp_path, name).table for name in ("train", "val"))
    assert train.skeleton == val.skeleton == COCO_SKELETON
    assert np.array_equal(train.keypoints[0, :, 0], 10 + np.arange(17))
    assert val.keypoints[0, :3, 0].tolist() == [30, 10, 0]
    assert load_path(tmp_path, skeleton=list(COCO_NAMES[::-1])).table.keypoints[0, -1, 0] == 30


def make_mouse(class_name="mouse", tail_name="tail"):
    return [make_box(class_name, 5), make_point("snout", 10), make_point(tail_name, 30)]


def test_shape_type_is_read_in_any_case_and_an_unknown_one_is_an_error(tmp_path):
    write_labelme(tmp_path, [make_point("snout", 10, shape_type=" Point"), make_box("arena", 5, shape_type="circle")])
    split = load_path(tmp_path)
    assert split.table.keypoints.tolist() == [[[10, 20, 2]]]
    assert "arena is a circle" in split.describe()
    write_labelme(tmp_path, [make_point("snout", 10), make_point("tail", 20, shape_type="piont")])
    with pytest.raises(UserError, match="tail has the unknown shape_type 'piont'"):
        load_path(tmp_path)


def test_keypoints_around_their_box_are_accepted(tmp_path):
    shapes = [make_box("ruler", 5), make_point("start", 4), make_point("end", 36)]
    assert load_path(write_labelme(tmp_path, shapes)).table.keypoints[0, :, 0].tolist() == [36, 4]


def test_equivalent_class_spellings_are_one_class(tmp_path):
    write_labelme(tmp_path, *map(make_mouse, ["Mouse", "mouse", "mouse ", "mouse"]))
    assert load_path(tmp_path).table.class_names == ("mouse",)
    assert load_path(tmp_path, reader_version=1).table.class_names == ("Mouse", "mouse", "mouse ")


@pytest.mark.parametrize(
    ("shapes", "message", "declaration"),
    [
        (make_mouse(tail_name="tial"), "tial, where .* have tail", {"skeleton": ["snout", "tail", "tial"]}),
        (make_mouse(tail_name="tails"), "tails, where .* have tail", {"skeleton": ["snout", "tail", "tails"]}),
        (make_mouse("mosue"), "mosue, where .* have mouse", {"categories": ["mouse", "mosue"]}),
    ],
)
def test_typo_is_an_error_unless_declared(tmp_path, shapes, message, declaration):
    write_labelme(tmp_path, *[make_mouse()] * 9, shapes)
    with pytest.raises(UserError, match=rf"9\.json: it has the label {message}"):
        load_path(tmp_path)
    table = load_path(tmp_path, skip_bad=True).table
    assert (table.skeleton.names, table.class_names, len(table.image_ids)) == (("snout", "tail"), ("mouse",), 9)
    assert len(load_path(tmp_path, **declaration).table.image_ids) == 10


@pytest.mark.parametrize("names", [("left_paw", "right_paw"), ("toe1", "toe2"), ("lwing", "rwing"), ("tail", "paw")])
def test_distinct_names_that_never_occur_together_are_not_typos(tmp_path, names):
    write_labelme(tmp_path, *[make_mouse(tail_name=names[0])] * 5, make_mouse(tail_name=names[1]))
    assert set(load_path(tmp_path).table.skeleton.names) == {"snout", *names}


@pytest.mark.parametrize("is_grouped", [(0, 0, 0), (1, 1, 1), (1, 0, 1), (0, 1, 1), (0, 0, 1)], ids=str)
def test_rectangle_and_outline_of_one_object_are_one_instance(tmp_path, is_grouped):
    shapes = []
    for left in (5, 50):
        box_group, outline_group, point_group = (left if flag else None for flag in is_grouped)
        shapes += [make_box("outline", left + 2, outline_group, "polygon"), make_box("ruler", left, box_group)]
        shapes.append(make_point("corner", left + 9, group=point_group))
    table = load_path(write_labelme(tmp_path, shapes)).table
    assert (table.class_names, table.keypoints[:, 0, 0].tolist()) == (("ruler",), [14, 59])
    assert table.boxes_xywh.tolist() == [[5, 10, 30, 40], [50, 10, 30, 40]]


def test_box_covers_all_polygons_of_a_group(tmp_path):
    shapes = [make_box("rat", 5, 0, "polygon"), make_box("rat", 50, 0, "polygon"), make_point("head", 70, group=0)]
    assert load_path(write_labelme(tmp_path, shapes)).table.boxes_xywh.tolist() == [[5, 10, 75, 40]]


def test_file_that_matches_two_images_or_shares_one_is_an_error(tmp_path):
    write_labelme(tmp_path, make_mouse(), make_mouse())
    edit_json(tmp_path / "1.json", lambda file: file.update(imagePath="0.png"))
    with pytest.raises(UserError, match=r"named after 1\.png, but its imagePath is 0\.png"):
        load_path(tmp_path)
    shutil.move(tmp_path / "1.json", tmp_path / "copy.json")
    with pytest.raises(UserError, match=r"copy\.json: .*0\.json labels the same image"):
        load_path(tmp_path)


def write_directories(root, *names):
    for name in names:
        write_labelme(root / name, make_mouse(), make_mouse())


@pytest.mark.parametrize("names", [("images/train", "images/val"), ("Training/day1", "val_set", "test")])
def test_split_directories_are_found_at_any_depth(tmp_path, names, capsys):
    write_directories(tmp_path, *names)
    for split, name in zip(("train", "val"), names, strict=False):
        assert load_path(tmp_path, split, for_evaluation=False).table.files_read == (
            f"{tmp_path / name} (2 labelme files)",
        )
    assert ("test is not read" in capsys.readouterr().out) == ("test" in names)


@pytest.mark.parametrize(
    "names", [("new_batch", "train", "train2", "val"), ("day1", "day2", "val"), ("day1", "test"), ("holdout", "train")]
)
def test_directories_beside_a_split_are_neither_dropped_nor_pooled(tmp_path, names):
    write_directories(tmp_path, *names)
    with pytest.raises(UserError, match=f"labels in {', '.join(names)}, and can be read in two ways"):
        load_path(tmp_path)


def test_directories_without_split_names_are_pooled_and_listed(tmp_path):
    write_directories(tmp_path, "day1", "training_day2")
    (tmp_path / "day1/cycle").symlink_to(tmp_path)
    description = load_path(tmp_path).describe()
    assert "4 images" in description
    assert f"labels: {tmp_path}/day1 (2 labelme files)\n  labels: {tmp_path}/training_day2 (2" in description


def test_validation_directory_is_excluded_from_the_training_directory_that_contains_it(tmp_path):
    write_directories(tmp_path, "day1", "day2", "val")
    train = {"annotations": str(tmp_path), "images": str(tmp_path)}
    split = load_path(tmp_path / "val", "train", train=train)
    assert split.table.file_names.tolist() == ["day1/0.png", "day1/1.png", "day2/0.png", "day2/1.png"]
    assert not split.issues
