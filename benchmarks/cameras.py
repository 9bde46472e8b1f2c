"""Run one `predict` on eight loopback cameras. One is killed after 30% of the run, and one stalls after 50%.

python benchmarks/cameras.py ASSETS [--seconds=600] [--imgsz=160] [--rate=4]
"""

import argparse
import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import cv2
import numpy as np
import psutil
from rival import build_posenet_command

from posenet.data.readers.coco import read_coco
from posenet.media.images import read_image

CAMERAS, KILLED, STALLED, INTERVAL_COUNT = 8, 6, 7, 10
WIDTH, HEIGHT, SPACING = 480, 240, 45  # each camera's person stands SPACING pixels to the right of the last one's


class Camera(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while self.server.state != "killed":
                if self.server.state == "live":
                    jpeg = self.server.jpegs[int(time.time() * self.server.rate) % len(self.server.jpegs)]
                    header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                    self.wfile.write(header + jpeg + b"\r\n")
                time.sleep(1 / self.server.rate)

    def log_message(self, *_):
        pass


def crop_person(assets):
    """Return a BGR crop of the narrowest fully labelled person who is the only one in an image."""
    coco_root = assets / "data/coco-mini"
    table = read_coco(coco_root / "annotations/person_keypoints_val2017.json", coco_root / "val2017")
    single_instances = [
        (image, rows[0])
        for image in table.keypoint_image_indices
        if len(rows := table.get_keypoint_instance_indices(image)) == 1
    ]
    complete = [(image, row) for image, row in single_instances if table.keypoints[row, 5:, 2].all()]
    image, row = max(complete, key=lambda pair: table.boxes_xywh[pair[1], 3] / table.boxes_xywh[pair[1], 2])
    x, y, width, height = table.boxes_xywh[row].astype(int)
    return cv2.resize(read_image(table.get_image_path(image))[y : y + height, x : x + width, ::-1], (80, 210))


def start_camera(index, person, rate):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Camera)
    server.state, server.rate, server.jpegs = "live", rate, []
    for offset in (0, 2, 4, 2):
        image = np.full((HEIGHT, WIDTH, 3), 120, np.uint8)
        image[15:225, 20 + SPACING * index + offset :][:, :80] = person
        server.jpegs.append(cv2.imencode(".jpg", image)[1].tobytes())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def monitor_run(process, lines, cameras, seconds):
    """Print, for each interval of the run, the working cameras' latency from arrival to record, and the memory."""
    delays, megabytes, ids, misplaced_count = defaultdict(list), {}, defaultdict(set), 0
    start_time, unfinished = time.time(), ""
    while (
        interval := int(INTERVAL_COUNT * (time.time() - start_time) / seconds)
    ) < INTERVAL_COUNT and process.poll() is None:
        if interval >= 3 and cameras[KILLED].state == "live":
            cameras[KILLED].state = "killed"
            cameras[KILLED].shutdown()
            cameras[KILLED].server_close()
        cameras[STALLED].state = "stalled" if interval >= 5 else "live"
        *complete, unfinished = (unfinished + lines.read()).split("\n")
        for record in map(json.loads, complete):
            index = int(record["source"].removeprefix("camera"))
            if index not in (KILLED, STALLED):
                delays[interval].append(time.time() - datetime.fromisoformat(record["timestamp"]).timestamp())
            for person in record["people"]:
                ids[index].add(person["track_id"])
                misplaced_count += round(((person["box"][0] + person["box"][2]) / 2 - 62) / SPACING) != index
        megabytes[interval] = psutil.Process(process.pid).memory_info().rss / 1e6
        time.sleep(0.02)
    print("| interval | records | median delay, ms | 99th percentile | longest | memory, MB |\n" + "|---" * 6 + "|")
    for interval, values in delays.items():
        percentiles = " | ".join(f"{1000 * value:.0f}" for value in np.percentile(values, [50, 99, 100]))
        print(f"| {interval + 1} | {len(values)} | {percentiles} | {megabytes[interval]:.0f} |")
    print(f"Misplaced people: {misplaced_count}. Ids: { {i: sorted(ids[i] - {None}) for i in sorted(ids)} }")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--imgsz", type=int, default=160)
    parser.add_argument("--rate", type=float, default=4)
    arguments = parser.parse_args()
    person = crop_person(arguments.assets)
    cameras = [start_camera(index, person, arguments.rate) for index in range(CAMERAS)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        source_list, out = Path(temporary_directory, "cameras.txt"), Path(temporary_directory, "out")
        source_list.write_text(
            "".join(f"camera{i} = http://127.0.0.1:{c.server_port}/\n" for i, c in enumerate(cameras))
        )
        options = [
            f"ckpt={arguments.assets}/weights/yolo11n-pose.pt",
            f"source={source_list}",
            f"imgsz={arguments.imgsz}",
        ]
        options += ["track=true", f"segment={arguments.seconds / INTERVAL_COUNT}", f"out={out}"]
        with subprocess.Popen([sys.executable, *build_posenet_command("predict", *options)]) as process:
            try:
                while process.poll() is None and not (out / "poses.jsonl").exists():
                    time.sleep(0.05)
                with (out / "poses.jsonl").open() as lines:
                    monitor_run(process, lines, cameras, arguments.seconds)
            finally:
                process.send_signal(signal.SIGTERM)
        for name, statistics in json.loads((out / "summary.json").read_text())["sources"].items():
            videos = [file for file in statistics["files"] if file.endswith(".mp4")]
            stored = sum(count_frames(out / file) for file in videos)
            print(f"{name}: {statistics['frames']} frames predicted, and {stored} in {len(videos)} videos")


def count_frames(path):
    with av.open(path) as video:
        return video.streams.video[0].frames


if __name__ == "__main__":
    main()
