import io
import random
import struct
import warnings
import zlib

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from text import tiny_checkpoints as tiny
from text.tiny_checkpoints import pil_image_processor

from fastnn_client import InputError
from fastnn_client.processors import ImageClassificationProcessor

PIXELS = np.array(
    [[(255, 0, 0), (0, 255, 0), (0, 0, 255)], [(0,) * 3, (128,) * 3, (255,) * 3]], "u1"
)
PICTURE = Image.fromarray(PIXELS)
GREY = np.asarray(PICTURE.convert("L"))


def saved(image, format="PNG", **options):
    out = io.BytesIO()
    image.save(out, format, **options)
    return out.getvalue()


def pixels_of(source):
    """The picture that a model gets where nothing resizes it, as height x width x RGB."""
    (batch,) = ImageClassificationProcessor(labels="ab").process_batch([{"image": source}])
    return np.rint(255 * batch["pixel_values"][0].permute(1, 2, 0).numpy()).astype("u1")


def test_every_kind_of_source(tmp_path):
    path = tmp_path / "a.jpg"  # the content decides, not the name
    path.write_bytes(data := saved(PICTURE))
    for source in (path, str(path), data, bytearray(data), PICTURE, PIXELS, {"bytes": data}):
        assert np.array_equal(pixels_of(source), PIXELS)


def test_the_callers_image_is_left_as_it_is():
    def paints(image, **options):
        image.paste("white", (0, 0, 3, 2))
        return {"pixel_values": np.asarray(image)[None]}

    image = PICTURE.copy()
    (batch,) = ImageClassificationProcessor(paints, labels="ab").process_batch([image])
    assert (batch["pixel_values"] == 255).all()
    assert np.array_equal(image, PIXELS)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(PICTURE.convert("RGBA")), PIXELS),
        (saved(PICTURE.convert("CMYK"), "TIFF"), PIXELS),
        (saved(PICTURE.quantize(6)), PIXELS),
        (saved(PICTURE.convert("L")), GREY[..., None]),
        (saved(PICTURE.convert("LA")), GREY[..., None]),
        (saved(Image.fromarray(GREY.astype("u2") * 257)), GREY[..., None]),
        (saved(Image.fromarray(GREY.astype("f4") / 255), "TIFF"), GREY[..., None]),
        (saved(Image.new("RGBA", (3, 2), (0, 0, 0, 0))), 255),
        (saved(Image.new("P", (3, 2)), transparency=0), 255),
    ],
    ids=["RGBA", "CMYK", "P", "L", "LA", "I;16", "F", "clear RGBA", "clear P"],
)
def test_every_mode_becomes_rgb(data, expected):
    assert np.array_equal(pixels_of(data), np.broadcast_to(expected, (2, 3, 3)))


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation_is_undone_once(orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(np.rot90(PIXELS, turns)), exif=exif)
    opened = Image.open(io.BytesIO(data))
    for source in (data, opened, opened, ImageOps.exif_transpose(opened)):
        assert np.array_equal(pixels_of(source), PIXELS)


def test_a_rotated_photo(shared_data):
    upright, rotated = (pixels_of(shared_data / f"images/Landscape_{n}.jpg") for n in (1, 6))
    assert np.abs(np.asarray(upright, float) - np.asarray(rotated, float)).mean() < 5


def claiming(width, height):
    """A tiny PNG whose header claims another size."""
    data = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (claiming(13_000, 13_000), "past the limit of 150,000,000"),
        (claiming(100_000, 100_000), "past the limit of 150,000,000"),
        (claiming(1, 100_000), "at most 500 times"),
        (saved(Image.effect_noise((64, 64), 9), "JPEG")[:-200], "cannot be read"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no known image format"),
        ("nowhere.png", "there is no image nowhere.png"),
        (7, "not int"),
    ],
    ids=["large", "huge", "thin", "cut", "PostScript", "missing", "number"],
)
def test_refusals(source, message):
    with pytest.raises(InputError, match=message):
        pixels_of(source)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "a.png").open("wb") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(InputError, match="bytes, past the limit"):
        pixels_of(tmp_path / "a.png")


@pytest.mark.filterwarnings("ignore:::PIL")
def test_damaged_files_raise_only_our_error(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50_000)  # Pillow refuses twice as many
    rng, refused = random.Random(0), 0
    files = [saved(PICTURE, format) for format in ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP")]
    for _ in range(600):
        data = bytearray(rng.choice(files))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert pixels_of(data).shape[2] == 3
        except InputError:
            refused += 1
    assert 50 < refused < 550


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {"size": {"height": 24, "width": 31}}),
        ("CLIP", {"size": {"shortest_edge": 33}, "crop_size": 28}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("ViT", {"size": 20, "do_pad": True, "pad_size": 30}),
    ],
)
def test_pixels_equal_those_of_transformers(family, settings):
    theirs = pil_image_processor(family, **settings)
    noise = np.random.default_rng(1)
    sizes = noise.integers(5, 90, (30, 2))
    images = [Image.fromarray(noise.integers(256, size=(*size, 3), dtype="u1")) for size in sizes]
    processor = ImageClassificationProcessor(theirs, labels="ab")
    for mean in (0.1, 0.6):  # the settings may be edited after the first use
        theirs.image_mean = [mean, 0.2, 0.3]
        (batch,) = processor.process_batch(images, 30)
        assert np.array_equal(batch["pixel_values"], theirs(images)["pixel_values"])


def test_threads_share_a_lazy_image_and_name_a_bad_one():
    processor, filters = ImageClassificationProcessor(labels="ab"), list(warnings.filters)
    lazy = Image.open(io.BytesIO(saved(PICTURE)))
    (batch,) = processor.process_batch([lazy] * 8)
    assert np.allclose(batch["pixel_values"].permute(0, 2, 3, 1) * 255, PIXELS)
    with pytest.raises(InputError, match="example 5: the image is in no known"):
        list(processor.process_batch([*[lazy] * 5, b"text", lazy]))
    assert warnings.filters == filters


def test_a_datasets_images_reach_the_threads_as_files(monkeypatch):
    data = datasets.Dataset.from_dict({"image": [PICTURE] * 2})
    # The dataset would decode them one after another.
    monkeypatch.setattr(datasets.Image, "decode_example", lambda *_, **__: pytest.fail("decoded"))
    (batch,) = ImageClassificationProcessor(labels="ab").process_batch(data)
    assert np.allclose(batch["pixel_values"].permute(0, 2, 3, 1) * 255, PIXELS)


@pytest.mark.parametrize(
    ("labels", "problem_type", "expected"),
    [("abc", "multi_label_classification", [0.982, 0.982, 0.018]), ("a", None, [4.0])],
)
def test_a_classifier_follows_its_problem_type(tmp_path, labels, problem_type, expected):
    config = transformers.ViTConfig(id2label=dict(enumerate(labels)), problem_type=problem_type)
    config.save_pretrained(tmp_path)
    tiny.pil_image_processor("ViT").save_pretrained(tmp_path)
    processor = ImageClassificationProcessor.from_pretrained(tmp_path)
    (batch,) = processor.process_batch([Image.new("RGB", (8, 8))])
    logits = torch.tensor([[4.0, 4, -4]])[:, : len(labels)]
    (result,) = processor.process_output_batch({"logits": logits}, batch)
    assert result.scores == pytest.approx(expected, abs=1e-3)
