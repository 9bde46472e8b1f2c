import pytest

from posenet.data.discovery import discover_data_options
from posenet.errors import UserError
from tests.data.label_files import load_path, write_frames

ONE_ANIMAL = """scorer,me,me,me,me
bodyparts,leftear,leftear,rightear,rightear
coords,x,y,x,y
labeled-data\\day\\0.png,10.5,20,30.5,20
labeled-data/day/1.png,,,40,30
labeled-data/day/2.png,,,,
"""
SEVERAL_ANIMALS = """scorer,,,me,me,me,me,me,me,me,me,me,me
individuals,,,a,a,a,a,b,b,b,b,single,single
bodyparts,,,rightear,rightear,leftear,leftear,rightear,rightear,leftear,leftear,nest,nest
coords,,,x,y,x,y,x,y,x,y,x,y
labeled-data,night,0.png,1,2,3,4,5,6,7,8,9,9
labeled-data,night,1.png,,,,,15,16,17,18,,
"""


def write_video_labels(project, name, text):
    write_frames(project / "labeled-data" / name, 3)
    (path := project / "labeled-data" / name / "CollectedData_me.csv").write_text(text, "utf-8")
    return path


@pytest.mark.parametrize(
    "change",
    [
        str,
        lambda text: "\ufeff" + text.replace(",", ";").replace(".5", ",5").replace("\n", "\r\n"),
        lambda text: "Mice\n\n" + text.replace(",,,40", ",NaN,nan,40").replace(",", "\t") + "\n\t\t\n",
    ],
)
def test_single_animal_csv_is_read_with_any_delimiter(tmp_path, change):
    split = load_path(write_video_labels(tmp_path, "day", change(ONE_ANIMAL)))
    table = split.table
    assert table.keypoints.tolist() == [[[10.5, 20, 2], [30.5, 20, 2]], [[0, 0, 0], [40, 30, 2]]]
    assert table.boxes_xywh.tolist() == [[8.5, 18, 24, 4], [20, 10, 40, 40]]
    assert (table.skeleton.flip, table.file_names[1]) == ((1, 0), "labeled-data/day/1.png")
    assert len(table.image_ids) == 2
    assert "nothing is labelled in this frame" in split.describe()


def test_project_merges_videos_by_body_part_name(tmp_path):
    write_video_labels(tmp_path, "day", ONE_ANIMAL)
    write_video_labels(tmp_path, "night", SEVERAL_ANIMALS)
    (tmp_path / "config.yaml").write_text("skeleton:\n- [leftear, rightear]\n- [nest, leftear]")
    assert discover_data_options(tmp_path / "config.yaml") == discover_data_options(tmp_path)
    split = load_path(tmp_path, categories=["animal"])
    assert split.table.image_indices.tolist() == [0, 1, 2, 2, 3]
    assert split.table.keypoints[2:, :, 0].tolist() == [[3, 1], [7, 5], [17, 15]]
    assert split.table.skeleton.edges == ((0, 1),)
    assert len(load_path(tmp_path, "train", for_evaluation=False).table.image_ids) == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("40,30", "40,", "line 5, rightear is at '40', ''"),
        ("40,30", "40,far", "line 5, rightear"),
        ("10.5,20,", "10,5,20,", "line 4 has 6 cells"),
        ("day/1.png", "day/0.png", "both label"),
        ("labeled-data/day/1.png", "1", "names no image"),
        ("day/1.png", "day/7.png", r"7\.png: the image is missing"),
        ("x,y,x,y", "x,y,x,z", "a column x and a column y"),
        ("coords", "bodyparts,a,a,b,b\ncoords", "two different bodyparts rows"),
        ("40,30", "400,30", "far outside the image"),
        ("coords", "axes", "not a DeepLabCut CSV"),
    ],
)
def test_invalid_csv_error_includes_its_location(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        load_path(write_video_labels(tmp_path, "day", ONE_ANIMAL.replace(old, new)))


def test_deeplabcut_example_project_is_read(assets):
    table = load_path(assets / "data/tool-exports/deeplabcut").table
    assert (table.keypoints.shape, table.skeleton.flip) == ((6, 4, 3), (0, 2, 1, 3))
    assert table.keypoints[1, 3].tolist() == [95.821, 221.361, 2]


def write_config(project, text):
    (project / "config.yaml").write_text(f"scorer: me\nvideo_sets:\n  C:\\videos\\day.avi: {{crop: '0, 9'}}\n{text}")


def test_config_selects_the_videos_the_scorer_and_the_body_parts(tmp_path):
    path = write_video_labels(tmp_path, "day", ONE_ANIMAL)
    path.with_name("CollectedData_other.csv").write_text(ONE_ANIMAL)
    write_video_labels(tmp_path, "day test", ONE_ANIMAL)
    write_config(tmp_path, "bodyparts: [rightear]")
    split = load_path(tmp_path)
    assert split.table.keypoints.tolist() == [[[30.5, 20, 2]], [[40, 30, 2]]]
    assert split.table.files_read == (str(tmp_path / "config.yaml"), str(path))
    for note in ("its video is not in video_sets", "config.yaml has scorer: me", "config.yaml does not list leftear"):
        assert note in split.describe()


def test_config_orders_the_body_parts_and_selects_the_individuals(tmp_path):
    write_video_labels(tmp_path, "day", SEVERAL_ANIMALS)
    entries = "multianimalproject: true\nbodyparts: MULTI!\nmultianimalbodyparts: [leftear, rightear]"
    write_config(tmp_path, f"{entries}\nindividuals: [b]\nuniquebodyparts: []")
    assert load_path(tmp_path).table.keypoints[..., 0].tolist() == [[7, 5], [17, 15]]


def test_all_videos_are_read_if_none_is_in_video_sets(tmp_path):
    for name in ("a", "b"):
        write_video_labels(tmp_path, name, ONE_ANIMAL)
    write_config(tmp_path, "")
    assert len(load_path(tmp_path).table.image_ids) == 4


@pytest.mark.parametrize("parent", ["", "new/"])
def test_csv_outside_video_directories_is_rejected_or_reported(tmp_path, parent):
    path = write_video_labels(tmp_path, "day", ONE_ANIMAL)
    (tmp_path / parent).mkdir(exist_ok=True)
    (tmp_path / parent / path.name).write_text(ONE_ANIMAL.replace("10.5", "11.5"))
    with pytest.raises(UserError, match=f"two ways: from {tmp_path}/{parent}{path.name}, or .* {path}"):
        load_path(tmp_path)
    assert load_path(tmp_path / "labeled-data").table.keypoints[0, 0, 0] == 10.5
    write_config(tmp_path, "")
    split = load_path(tmp_path)
    assert split.table.keypoints[0, 0, 0] == 10.5
    assert "outside the videos' directories" in split.describe()


@pytest.mark.parametrize("suffix", ["singleanimal", "multianimal", "windows"])
def test_backup_is_not_read(tmp_path, suffix):
    path = write_video_labels(tmp_path, "day", ONE_ANIMAL)
    path.with_stem(path.stem + suffix).write_text(ONE_ANIMAL.replace("10.5", "11.5"))
    split = load_path(tmp_path)
    assert split.table.keypoints[0, 0, 0] == 10.5
    assert f"{suffix}.csv: it is a backup" in split.describe()


def test_split_directories_are_not_pooled(tmp_path):
    paths = {name: write_video_labels(tmp_path, name, ONE_ANIMAL) for name in ("train", "val")}
    for name, path in paths.items():
        assert load_path(tmp_path, name, for_evaluation=False).table.files_read == (str(path),)


@pytest.mark.parametrize("spelling", ["LeftEar", "left ear", "Leftear"])
def test_equivalent_spellings_are_one_keypoint(tmp_path, spelling):
    write_video_labels(tmp_path, "day", ONE_ANIMAL)
    write_video_labels(tmp_path, "night", ONE_ANIMAL.replace("leftear", spelling))
    table = load_path(tmp_path).table
    assert (table.skeleton.names, table.keypoints[:, 0, 0].tolist()) == (("leftear", "rightear"), [10.5, 0, 10.5, 0])


def test_misspelled_body_part_is_rejected_unless_declared(tmp_path):
    write_video_labels(tmp_path, "day", ONE_ANIMAL.replace("leftear", "tial"))
    for name in ("dusk", "night"):
        write_video_labels(tmp_path, name, ONE_ANIMAL.replace("leftear", "tail"))
    message = r"day/CollectedData_me.csv has the body part tial, where the rest of the project has tail"
    with pytest.raises(UserError, match=message):
        load_path(tmp_path)
    assert load_path(tmp_path, skeleton=["tial", "rightear", "tail"]).table.keypoints.shape == (6, 3, 3)
    write_config(tmp_path, "bodyparts: [tail, rightear]")
    with pytest.raises(UserError, match=message):
        load_path(tmp_path)


def test_likelihood_is_read_only_from_model_output(tmp_path):
    text = "scorer,me,me,me,me,me,me\nbodyparts,a,a,a,b,b,b\ncoords,x,y,likelihood,x,y,likelihood\n"
    path = write_video_labels(tmp_path, "day", text + "0.png,10,20,0.04,30,40,0.9")
    table = load_path(path).table
    assert (table.keypoints.tolist(), table.is_model_labelled) == ([[[10, 20, 2], [30, 40, 2]]], False)
    table = load_path(path.rename(path.with_name("machinelabels-iter0.csv"))).table
    assert (table.keypoints.tolist(), table.is_model_labelled) == ([[[0, 0, 0], [30, 40, 2]]], True)


@pytest.mark.parametrize("position", ["0,0", "-1,-1", "0,20", "96,20", "20,70"])
def test_point_that_is_not_inside_the_image_is_unlabelled(tmp_path, position):
    table = load_path(write_video_labels(tmp_path, "day", ONE_ANIMAL.replace("10.5,20", position))).table
    assert table.keypoints[0].tolist() == [[0, 0, 0], [30.5, 20, 2]]
    assert table.boxes_xywh[0].tolist() == [10.5, 0, 40, 40]


def test_unique_body_parts_are_a_second_class(tmp_path):
    write_video_labels(tmp_path, "night", SEVERAL_ANIMALS + "labeled-data,night,2.png,,,,,,,,,50,40\n")
    split = load_path(tmp_path)
    assert (split.table.class_names, split.table.classes.tolist()) == (("animal", "single"), [0, 0, 1, 0, 1])
    assert split.table.keypoints[-1].tolist() == [[0, 0, 0], [0, 0, 0], [50, 40, 2]]
    assert "nothing is labelled" not in split.describe()
    animals = load_path(tmp_path, categories=["animal"]).table
    assert (animals.keypoints.shape, len(animals.image_ids)) == ((3, 2, 3), 3)


def test_reader_version_1_keeps_the_images_and_keypoints_of_a_stored_run(tmp_path):
    write_video_labels(tmp_path, "day", ONE_ANIMAL.replace("leftear", "Leftear"))
    write_video_labels(tmp_path, "night", SEVERAL_ANIMALS)
    write_config(tmp_path, "bodyparts: [rightear]")
    table = load_path(tmp_path, reader_version=1).table
    assert (table.skeleton.names, table.class_names) == (("Leftear", "rightear", "leftear"), ("animal",))
    assert table.image_indices.tolist() == [0, 1, 2, 2, 3]
