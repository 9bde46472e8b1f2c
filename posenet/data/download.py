"""Resumable download and extraction of COCO 2017."""

import http.client
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path

from tqdm import tqdm

from posenet.errors import UserError

# The annotations come last, so that training reports an incomplete download as missing data.
ARCHIVES = ("zips/val2017.zip", "zips/train2017.zip", "annotations/annotations_trainval2017.zip")
CHUNK_BYTES = 1 << 20


def download_coco(root: Path, base_url: str) -> None:
    """Download and extract ARCHIVES from `base_url` into `root`, resuming any interrupted download."""
    root.mkdir(parents=True, exist_ok=True)
    for archive in ARCHIVES:
        name = Path(archive).name
        marker_path, partial_path = root / f".{name}.unpacked", root / f"{name}.part"
        if marker_path.exists():
            continue
        _download_file(f"{base_url.rstrip('/')}/{archive}", partial_path)
        _extract_archive(partial_path, root)
        marker_path.touch()
        partial_path.unlink()


def _download_file(url: str, partial_path: Path) -> None:
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            if response.status != http.HTTPStatus.PARTIAL_CONTENT:
                offset = 0
            total = None if response.length is None else offset + response.length
            progress = tqdm(desc=partial_path.stem, initial=offset, total=total, unit="B", unit_scale=True)
            with partial_path.open("ab" if offset else "wb") as file, progress:
                while chunk := response.read(CHUNK_BYTES):
                    progress.update(file.write(chunk))
            if response.length:
                raise ConnectionError("the connection closed early")
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # the file is already complete
        raise UserError(f"Downloading {url} failed: {error}. Run the command again to resume.") from error


def _extract_archive(archive: Path, root: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as zip_file:
            for member in tqdm(zip_file.infolist(), desc=f"unpacking {archive.stem}", unit="file"):
                target = root / member.filename
                if not target.is_file() or target.stat().st_size != member.file_size:
                    zip_file.read(member)  # verifies the CRC first, so that no corrupt file of the right size remains
                    zip_file.extract(member, root)
    except (zipfile.BadZipFile, zlib.error) as error:
        archive.unlink()
        raise UserError(f"{archive} is corrupt ({error}) and has been deleted. Run the command again.") from error
