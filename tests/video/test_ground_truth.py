import pytest

from posenet.errors import UserError
from posenet.video.metrics import read_ground_truth

VALID_TEXT = "1,7,10.5,20,40,100,1,1,0.8\n2,7,11.5,20,40,100,1,1,0.8\n"
EXPECTED_ROWS = [[1, 7, 10.5, 20, 40, 100, 1, 1], [2, 7, 11.5, 20, 40, 100, 1, 1]]


@pytest.fixture
def read_rows(tmp_path):
    def read_text(text, scored_class=None):
        (tmp_path / "truth.txt").write_text(text, encoding="utf-8")
        return read_ground_truth(tmp_path / "truth.txt", scored_class).tolist()

    return read_text


def format_rows(*classes, ignored=()):
    return "".join(f"1,{i},0,0,5,5,{int(value not in ignored)},{value},1\n" for i, value in enumerate(classes))


@pytest.mark.parametrize(
    "text",
    [
        *(VALID_TEXT.replace(",", separator) for separator in (",", ";", "\t", " ", "  ", ", ", " ; ")),
        *(VALID_TEXT.replace("\n", ending) for ending in (",\n", ",,\r\n", "\n\n", "\n  \n", "\n,,,,,,,,\n", "\r")),
        "".join('"' + line.replace(",", '","') + '"\n' for line in VALID_TEXT.split()),
        "\ufeffframe,id,bb_left,bb_top,bb_width,bb_height,conf,class,visibility\n" + VALID_TEXT,
        "# Camera 2, north door\n\nFrame;ID;X;Y;W;H\n" + VALID_TEXT,
        "# frame numbers start at one in this file\n" + VALID_TEXT,
        "frame id x y w h\n" + VALID_TEXT,
        "# frame, id, box\n" + VALID_TEXT,
        "# <frame>, <id>, <bb_left>, <bb_top>, <bb_width>, <bb_height>, <conf>, <x>, <y>, <z>\n" + VALID_TEXT,
        "Frame Number,TrackID,x (px),y (px),Box Width,Box Height,not ignored,class_id,visibility\n" + VALID_TEXT,
        "frame_id,object_id,xmin,ymin,w,h\n" + VALID_TEXT,
        "frame,id,x1,y1,width,height\n" + VALID_TEXT,
        "# Ground truth of the north door camera\n" + VALID_TEXT + "# end\n",
    ],
)
def test_separators_headers_and_comments_are_parsed(read_rows, text):
    assert read_rows(text) == EXPECTED_ROWS


def test_class_ids_are_mapped_to_motchallenge_ids(read_rows):
    def read_classes(*arguments):
        return [row[7] for row in read_rows(*arguments)]

    assert (
        read_classes(format_rows(0, 0))
        == read_classes(format_rows(2, 2))
        == read_classes(format_rows(-1, -1))
        == [1, 1]
    )
    assert read_classes(format_rows(1, 7, ignored=[7])) == read_classes(format_rows(1, 7)) == [1, 7]
    assert read_classes(format_rows(0, 1, 2), 0) == [1, 3, 3]
    with pytest.raises(UserError, match="not among its classes, 0, 1"):
        read_rows(format_rows(0, 1), 5)
    with pytest.raises(UserError, match="no class column"):
        read_rows("1,1,0,0,5,5,1\n", 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("frame,id,x,y,w,h\n", "no boxes"),
        ("frame,id,x1,y1,x2,y2\n" + VALID_TEXT, "line 1 names column 5 'x2', where MOT has 'width'"),
        *(
            (
                f"{prefix}frame,id,{x},y,w,h\n".replace(",", separator) + VALID_TEXT,
                f"column 3 '{x}', where MOT has 'left'",
            )
            for x in ("x_center", "cx", "centreX", "xmax", "bb_right", "y")
            for prefix, separator in (("", ","), ("# ", ","), ("", " "))
        ),
        ("id frame x y w h\n" + VALID_TEXT, "column 1 'id'"),
        ("frame,class,x,y,w,h\n" + VALID_TEXT, "column 2 'class'"),
        ("frame,id,x,y,w,h,class,conf,visibility\n" + VALID_TEXT, "column 7 'class'"),
        ("frame,id,x,y,w,h,conf,visibility,class\n" + VALID_TEXT, "column 8 'visibility'"),
        ("1,1,0.5,0.5,0.1,0.2\n", "normalised"),
        ("1,1e300,0,0,5,5\n", "beyond the limit"),
        pytest.param("1," * 5000, "line 1 exceeds the limit of 8192 characters", id="long line"),
        ("1,2,3\n", "line 1 has 3 values, not 6"),
        (VALID_TEXT + "3,7,12,20,40,1", "line 3 has 6 values, not 9"),
        (VALID_TEXT + "3,7,,20,40,100,1,1,1", "line 3 has a value that is not a number"),
        ("1,1,nan,0,5,5\n", "not finite"),
        ("0,1,0,0,5,5\n", "frames from 1"),
        ("1,0.5,0,0,5,5\n", "not an integer"),
        ("1,1,0,0,-5,5\n", "negative width"),
        ("1,-1,0,0,5,5\n1,-1,9,9,5,5\n", "line 2 repeats an id"),
        ("1;1;1,234;0;5;5\n", "line 1 has a value that is not a number"),
        ("1 1 10,5 0 5 5\n", "line 1 has a value that is not a number"),
        ("Camera 2, north door\n" + VALID_TEXT, "start the line with #"),
        (format_rows(1, ignored=[1]), "every box as ignored"),
        (format_rows(0, 1), "classes 0, 1. Select one with ground_truth_class="),
    ],
)
def test_invalid_file_error_names_the_cause(read_rows, text, cause):
    with pytest.raises(UserError, match=rf"truth\.txt as MOT.*{cause}"):
        read_rows(text)


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "truth.txt").open("wb") as file:
        file.truncate(4 * 10**9)
    with pytest.raises(UserError, match="exceeds the limit of 250 MB"):
        read_ground_truth(tmp_path / "truth.txt")
