"""The endings by which a file in a folder is taken for an image."""

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".avif", ".jp2"}
    | {".tif", ".tiff", ".pbm", ".pgm", ".pnm", ".ppm"}
)
