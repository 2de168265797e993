"""Folders of pictures as users have them."""

import numpy as np
import pytest
from PIL import Image

from mlxq import MlxqWarning, Progress, SourceError
from mlxq.calibration.images import open_image
from mlxq.storage.formats.media import IMAGES, read_media


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "trip").mkdir()
    for name in ("10.png", "2.JPG", "trip/a b.webp"):
        Image.new("RGB", (8, 4), "red").save(tmp_path / name)
    for name in (".DS_Store", "._2.JPG", "Thumbs.db", "README.md"):
        (tmp_path / name).write_bytes(b"\0")
    return tmp_path


def prompts(folder, most=9):
    return {x.path.name: x.prompt for x in read_media(folder, IMAGES, most, Progress())}


def only_picture(path):
    return open_image(*read_media(path, IMAGES, 1, Progress())).image


def test_pictures_are_found_at_any_depth_in_natural_order(folder):
    assert list(prompts(folder)) == ["2.JPG", "10.png", "a b.webp"]
    assert list(prompts(folder, most=2)) == ["2.JPG", "a b.webp"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("2.txt", "\ufeffWhat, é?\r\n"),
        ("2.JPG.txt", "What, é?"),
        ("2.TXT", "What, é?"),
        ("Metadata.CSV", "File Name;Prompt\n2.JPG;What, é?\n"),
        ("metadata.jsonl", '{"file_name": "2.JPG", "question": "What, é?"}\r\n\r\n'),
        (
            "metadata.jsonl",
            '{"image": "./2.JPG", "Prompt": "What, é?"}\n{"file_name": "trip/a b.webp"}',
        ),
        ("metadata.csv", '\ufefffile_name,prompt\r\n2.JPG,"What, é?"\r\ntrip\\a b.webp,\r\n'),
    ],
)
def test_prompts(folder, name, content):
    (folder / name).write_bytes(content.encode())
    assert prompts(folder) == {"2.JPG": "What, é?", "10.png": "", "a b.webp": ""}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"file_name": "gone.png"}', "line 1 names 'gone.png'"),
        ('{"file_name": "../2.JPG"}', "line 1 names '../2.JPG'"),
        ('{"prompt": "Which?"}', 'line 1 needs a "file_name"'),
    ],
)
def test_a_table_that_does_not_fit_is_refused(folder, line, cause):
    (folder / "metadata.jsonl").write_text(line)
    with pytest.raises(SourceError, match=cause):
        prompts(folder)


def test_other_files_are_named_and_an_empty_folder_is_refused(folder):
    (folder / "phone.heic").touch()
    with pytest.warns(MlxqWarning, match=r"Left out phone\.heic"):
        prompts(folder)
    (folder / "empty").mkdir()
    with pytest.raises(SourceError, match="no file that this model takes"):
        prompts(folder / "empty")


def test_a_changed_picture_is_another_job_and_a_moved_one_is_not(folder):
    before = repr(read_media(folder / "trip", IMAGES, 9, Progress()))
    assert repr(read_media((folder / "trip").rename(folder / "x"), IMAGES, 9, Progress())) == before
    Image.new("RGB", (8, 4), "blue").save(folder / "x" / "a b.webp")
    assert repr(read_media(folder / "x", IMAGES, 9, Progress())) != before


def test_a_picture_is_shown_as_a_viewer_shows_it(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("L", (2048, 1024), 90).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((4, 4), 0x4000, np.uint16)).save(tmp_path / "deep.png")
    turned, clear, deep = (
        only_picture(tmp_path / x) for x in ("turned.jpg", "clear.png", "deep.png")
    )
    assert turned.size == (256, 512)
    assert [x.getpixel((0, 0)) for x in (turned, clear, deep)] == [(n,) * 3 for n in (90, 255, 64)]


def test_a_damaged_or_huge_picture_is_refused_by_name(folder, monkeypatch):
    (folder / "10.png").write_bytes((folder / "10.png").read_bytes()[:45])
    with pytest.raises(SourceError, match=r"10\.png as an image"):
        only_picture(folder / "10.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20)
    with pytest.raises(SourceError, match="exceeds limit"):
        only_picture(folder / "2.JPG")


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    "pixels",
    [
        (RAMP / 255).astype(np.float32),
        RAMP.astype(np.float32),
        (RAMP * 257).astype(np.float32),
        RAMP.astype(np.int32),
        (RAMP * 257).astype(np.int32),
        (RAMP << 23).astype(np.int32),
        (RAMP * 16).astype(np.uint16),
    ],
    ids=lambda pixels: f"{pixels.dtype} up to {pixels.max()}",
)
def test_a_deep_tiff_gives_the_pixels_of_one_of_eight_bits(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "scan.tif")
    assert (np.asarray(only_picture(tmp_path / "scan.tif"))[..., 0] == RAMP).all()


@pytest.mark.parametrize("pixels", [RAMP - 100, RAMP / 100, RAMP * np.nan], ids=range(3))
def test_a_tiff_whose_white_is_unclear_is_refused_by_name(tmp_path, pixels):
    Image.fromarray(pixels.astype(np.float32)).save(tmp_path / "scan.tif")
    with pytest.raises(SourceError, match=r"scan\.tif.*save it with 8 bits"):
        only_picture(tmp_path / "scan.tif")
