"""Time loading and validating labels at COCO's scale, as a YOLO directory and as a COCO file.

python benchmarks/labels.py ASSETS [--copies=10]

The labels are COCO's. Each image file is a copy of one grey JPEG, since validation reads only a file's ends.
"""

import argparse
import io
import tarfile
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image
from rival import ProcessRunner

WIDTH, HEIGHT = 64, 48
LOAD = """
import time
from posenet.data.settings import DataSettings, SplitFiles
from posenet.data.splits import load_split
files = SplitFiles('labels.json', 'images/train')
data = DataSettings(name={name!r}, file='data.yaml', train=files, val=files, train_on_backgrounds=True)
started = time.perf_counter()
table = load_split(data, 'train').table
seconds = time.perf_counter() - started
print(f'{{seconds:.1f}} s, {{len(table.image_ids):,}} images, {{len(table.image_indices):,}} people')
"""


def write_both_formats(archive, directory, copies):
    jpeg = io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT), "grey").save(jpeg, "JPEG")
    for subdirectory in ("images", "labels"):
        (directory / subdirectory / "train").mkdir(parents=True)
    images, annotations = [], []
    with tarfile.open(archive) as files:
        texts = [files.extractfile(file).read() for file in files if file.isfile() and "train2017" in file.name]
    for number, text in enumerate(texts * copies):
        (directory / f"labels/train/{number}.txt").write_bytes(text)
        (directory / f"images/train/{number}.jpg").write_bytes(jpeg.getvalue())
        images.append({"id": number, "file_name": f"{number}.jpg", "width": WIDTH, "height": HEIGHT})
        for row in np.array(text.split(), float).reshape(-1, 56):
            box = np.array([*(row[1:3] - row[3:5] / 2), *row[3:5]]) * (WIDTH, HEIGHT, WIDTH, HEIGHT)
            keypoints = (row[5:].reshape(-1, 3) * (WIDTH, HEIGHT, 1)).round(2).ravel().tolist()
            annotation = {"image_id": number, "category_id": 1, "bbox": box.round(2).tolist(), "keypoints": keypoints}
            annotations.append(msgspec.Raw(msgspec.json.encode(annotation)))
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "person"}]}
    (directory / "labels.json").write_bytes(msgspec.json.encode(content))
    (directory / "data.yaml").write_text("{train: images/train, val: images/train, kpt_shape: [17, 3]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--copies", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        archive = arguments.assets / "data/coco-labels/coco2017_pose_yolo_labels.tar.gz"
        write_both_formats(archive, Path(temporary_directory), arguments.copies)
        runner = ProcessRunner(Path(temporary_directory))
        time.sleep(2)  # younger files are not cached
        for name in ("yolo", "custom"):
            runner.environment["XDG_CACHE_HOME"] = f"{temporary_directory}/cache-{name}"
            for load in ("first", "second"):
                timing = runner.run(["-c", LOAD.format(name=name)])
                print(f"data={name}, {load} time: {timing.last_line}, {timing.megabytes:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
