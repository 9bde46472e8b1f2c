"""Train from scratch beside Ultralytics, and score every model with pycocotools.

python benchmarks/learning.py DIRECTORY yolov8n-pose.yaml:12 yolo26n-pose.yaml:10 yolov8_plus:6 [--seeds 0 1 2]

Each run is MODEL:EPOCHS, with its own defaults otherwise. The data are a synthetic set on which nothing was
tuned: smaller and more crowded people than synthetic_easy's, some seen from behind, with 13 keypoints.
"""

import argparse
import json
from pathlib import Path

from rival import ProcessRunner, build_posenet_command, build_ultralytics_command, write_yolo_dataset

from posenet.data.readers.coco import read_coco
from posenet.data.synthetic import SceneSettings, SyntheticSettings, ensure_synthetic_set
from posenet.experiments.evaluate import score_with_pycocotools

IMGSZ = 128
SCENES = SyntheticSettings(1, 1200, 300, SceneSettings(256, 3, (0.35, 1.0), 0.8, 0.15, 16, 2))
KEYPOINT_INDICES = [0, *range(5, 17)]
RIVAL_RESULTS = """
import json, pathlib
pathlib.Path('results.json').write_text(json.dumps([
    {{'image_id': int(pathlib.Path(found.path).stem), 'category_id': 1, 'score': score, 'keypoints': joints}}
    for found in model.predict({images!r}, conf=0.001, iou=0.7, imgsz={imgsz}, stream=True, verbose=False)
    for score, joints in zip(found.boxes.conf.tolist(), found.keypoints.data.flatten(1).tolist())
]))
"""


def prepare_dataset(directory):
    tables = {}
    for split in ("train", "val"):
        labels, images = ensure_synthetic_set(directory.parent / "drawn", SCENES, split)
        content = json.loads(labels.read_text())
        category = content["categories"][0]
        category.update(keypoints=[category["keypoints"][index] for index in KEYPOINT_INDICES], skeleton=[])
        for annotation in content["annotations"]:
            annotation["keypoints"] = [
                annotation["keypoints"][3 * index + axis] for index in KEYPOINT_INDICES for axis in range(3)
            ]
            del annotation["num_keypoints"]
        (directory / f"{split}.json").write_text(json.dumps(content))
        tables[split] = read_coco(directory / f"{split}.json", images)
    return tables, write_yolo_dataset(tables, directory / "yolo")


def train_and_score(directory, model, epochs, seed):
    runner = ProcessRunner(directory)
    tables, data_yaml = prepare_dataset(directory)
    if model.endswith(".yaml"):
        options = {"data": str(data_yaml), "epochs": epochs, "imgsz": IMGSZ, "seed": seed, "project": str(directory)}
        timing = runner.run(build_ultralytics_command(model, f"model.train(name='run', **{options})"))
        prediction_code = RIVAL_RESULTS.format(images=str(tables["val"].image_directory), imgsz=IMGSZ)
        runner.run(build_ultralytics_command(directory / "run/weights/best.pt", prediction_code))
        results = directory / "results.json"
    else:
        data = [f"data.{split}.annotations={table.source}" for split, table in tables.items()]
        data += [f"data.{split}.images={table.image_directory}" for split, table in tables.items()]
        options = [f"model={model}", "scale=n", f"epochs={epochs}", f"imgsz={IMGSZ}", f"seed={seed}"]
        timing = runner.run(build_posenet_command("train", "data=custom", *data, *options, "out=run"))
        runner.run(build_posenet_command("evaluate", "ckpt=run/best.pt", "out=scores"))
        results = directory / "scores/predictions.json"
    # Without boxes, pycocotools measures every model's detections by their keypoints alike.
    detections = [
        {key: value for key, value in row.items() if key != "bbox"} for row in json.loads(results.read_text())
    ]
    return timing.seconds, score_with_pycocotools(tables["val"], detections)["coco"]["keypoints"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for model, epochs in (run.split(":") for run in arguments.runs):
        for seed in arguments.seeds:
            directory = arguments.directory.resolve() / f"{Path(model).stem}-{epochs}-{seed}"
            seconds, scores = train_and_score(directory, model, int(epochs), seed)
            summary = f"{seconds:.0f} s, AP {100 * scores['AP']:.1f}, AP50 {100 * scores['AP50']:.1f}"
            print(f"{model}, {epochs} epochs, seed {seed}: {summary}", flush=True)


if __name__ == "__main__":
    main()
