"""The vlm model's image reader, run in the real server behind a model that needs no weights."""

import base64
import io
import shutil

import pytest
from PIL import Image
from serving.picture_server import picture_server
from serving.reference_client import stream
from serving.repositories import BUNDLED, parameters_of
from tritonclient.utils import InferenceServerException

from fastnn_client import LocalTriton

CODE = """
from decoupled import DecoupledModel
from pictures import PictureReader

class TritonPythonModel(DecoupledModel):
    def load(self, parameters):
        self.reader = PictureReader(parameters["allow_image_urls"] == "true", 2, 100_000, 10_000)

    def respond(self, exchange):
        picture = self.reader.read(exchange.value("image"))
        exchange.send(text=f"{picture.size} {picture.getpixel((0, 0))}")
"""


def encoded(mode="RGB", colour=(9, 8, 7), size=(4, 2), **options):
    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, "PNG", **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(exif=exif)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    shutil.copytree(BUNDLED / "vlm", root / "reader")
    (root / "reader/1/model.py").write_text(CODE)
    config = root / "reader/config.pbtxt"
    config.write_text(config.read_text().replace("fastnn_weights", "unused"))
    with LocalTriton(root, allow_image_urls=True) as allowing, LocalTriton(root) as default:

        def read(image, allow=True):
            [chunk] = stream(
                allowing if allow else default, "reader", {"prompt": "", "image": image}
            )
            return chunk["text"][0].decode()

        yield read
    assert parameters_of(root / "reader")["allow_image_urls"] == "false"


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (encoded(), "(4, 2) (9, 8, 7)"),
        (base64.b64encode(encoded()), "(4, 2) (9, 8, 7)"),
        (b"data:image/png;base64," + base64.b64encode(encoded()), "(4, 2) (9, 8, 7)"),
        (turned(), "(2, 4) (9, 8, 7)"),
        (encoded("L", 5), "(4, 2) (5, 5, 5)"),
        (encoded("I;16", 257 * 100), "(4, 2) (100, 100, 100)"),
        (encoded("RGBA", (0, 0, 0, 0)), "(4, 2) (255, 255, 255)"),
    ],
    ids=["bytes", "base64", "data URL", "rotated", "grey", "16 bits", "transparent"],
)
def test_a_picture_is_read_as_upright_rgb(read, image, expected):
    assert read(image) == expected


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"cat.png", "not a whole file"),
        (encoded()[:45], "not a whole file"),
        (encoded(size=(200, 200)), "more than 10000 pixels"),
        (bytes(100_001), "larger than 100000 bytes"),
    ],
    ids=["a path", "cut short", "too many pixels", "too many bytes"],
)
def test_a_bad_picture_is_named(read, image, message):
    with pytest.raises(InferenceServerException, match=message):
        read(image)


def test_urls_are_fetched_only_where_allowed(read):
    with picture_server(encoded()) as (url, requested):
        with pytest.raises(InferenceServerException, match="--allow-image-urls"):
            read(f"{url}/picture", allow=False)
        assert requested == []
        assert read(f"{url}/moved") == "(4, 2) (9, 8, 7)"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/huge", "larger than 100000 bytes"),
        ("/drip", "did not arrive within 2 s"),
        ("/absent", "404"),
        ("/moved-to-ftp", "unknown url type: ftp"),
    ],
)
def test_a_fetch_is_capped(read, path, message):
    with picture_server(b"") as (url, _), pytest.raises(InferenceServerException, match=message):
        read(url + path)


def test_a_file_url_is_never_read(read, tmp_path):
    (tmp_path / "own.png").write_bytes(encoded())
    with pytest.raises(InferenceServerException, match="must start with http"):
        read((tmp_path / "own.png").as_uri())
