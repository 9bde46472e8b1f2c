"""Files, devices and process resources. `import posenet` imports this package first, to check OpenCV."""

try:
    import cv2  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"Cannot import OpenCV: {error}. If a system library is missing, run `apt-get install libgl1 libglib2.0-0` "
        "(dnf: mesa-libGL glib2) or, without root, `pip install --force-reinstall --no-deps opencv-python-headless`."
    ) from error
