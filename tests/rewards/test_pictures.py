import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.rewards.made import picture
from vla_rl.contracts import InputError
from vla_rl.rewards.label_files import read_picture, read_pictures
from vla_rl.rewards.labels import ClassifierConfig


def read(*paths, **keys):
    return read_pictures(paths, ClassifierConfig(image_size=16, **keys))


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("L", (5, 3), 90), (90, 90, 90)),
        (Image.new("1", (5, 3), 1), (255, 255, 255)),
        (Image.new("I;16", (5, 3), 90 * 257), (90, 90, 90)),
        (Image.new("RGBA", (5, 3), (10, 20, 30, 128)), (10, 20, 30)),
        (Image.new("P", (5, 3), (10, 20, 30)), (10, 20, 30)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_kind_of_png_becomes_rgb(tmp_path, image, colour):
    image.save(tmp_path / "a.png")
    assert np.array_equal(read_picture(tmp_path / "a.png"), np.full((3, 5, 3), colour))


def test_a_photograph_is_turned_as_its_exif_says(tmp_path):
    stored, exif = np.zeros((16, 32, 3), np.uint8), Image.Exif()
    stored[:, :16], exif[ExifTags.Base.Orientation] = 255, 6  # 6: the stored left edge is the top
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    upright = read_picture(tmp_path / "a.jpg")
    assert upright.shape == (32, 16, 3) and upright[:16].min() > 240 and upright[16:].max() < 15


def test_subfolders_of_one_name_are_one_episode_in_order_of_time(tmp_path):
    for name, grey in (("failure/a/10.png", 2), ("failure/a/9.PNG", 1), ("Success/a/1.png", 3), ("failure/b/1.png", 4)):
        picture(tmp_path / name, (grey,) * 3, size=(7 * grey, 40))
    labels = read(tmp_path)
    found = [(each.frames.images["scene"][:, 8, 8, 0].tolist(), each.success.tolist()) for each in labels.episodes]
    assert found == [([1, 2, 3], [False, False, True]), ([4], [False])]
    assert labels.notes == ()


def test_loose_pictures_stand_alone_and_other_files_are_left_out(tmp_path):
    for name in ("success/1.JPG", "failure/1.jpeg", "success/.thumbnails/1.png", "__MACOSX/success/1.png"):
        picture(tmp_path / name)
    for name in (".DS_Store", "success/.DS_Store", "success/._1.JPG", "failure/2.heic"):
        (tmp_path / name).write_text("not a picture")
    labels = read(tmp_path)
    assert [(each.success.tolist(), each.is_episode) for each in labels.episodes] == [([False], False), ([True], False)]
    assert "left out: 1, such as" in labels.notes[0] and "2 pictures lie in no episode" in labels.notes[1]


def test_cameras_are_paired_by_name_and_each_path_has_its_instruction(tmp_path):
    for task in ("open", "close"):
        for role, blue in (("scene", 0), ("wrist", 9)):
            for frame in (1, 2):
                picture(tmp_path / task / role / f"success/a/{frame}.png", (frame, 0, blue))
        (tmp_path / task / "instruction.txt").write_text(f"{task} the drawer\n")
    labels = read(tmp_path / "open", tmp_path / "close")
    assert [each.instruction for each in labels.episodes] == ["open the drawer", "close the drawer"]
    colours = {role: frames[:, 0, 0].tolist() for role, frames in labels.episodes[0].frames.images.items()}
    assert colours == {"scene": [[1, 0, 0], [2, 0, 0]], "wrist": [[1, 0, 9], [2, 0, 9]]}
    assert list(read(tmp_path / "open", cameras="wrist").episodes[0].frames.images) == ["wrist"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["good/1.png"], "neither in itself nor one level down"),
        (["success/1.png", "wrist/success/1.png"], "both in itself and under wrist/"),
        (["success/a/wrist/1.png"], "wrist is a folder inside an episode"),
        (["success/1.png", "success/1.jpg"], "name the same frame"),
        (["success/1.bmp"], "has no PNG or JPEG file"),
        (["scene/success/1.png", "wrist/success/2.png"], "wrist lacks success/1"),
    ],
)
def test_another_layout_is_refused(tmp_path, names, message):
    for name in names:
        picture(tmp_path / name)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_a_truncated_picture_is_refused_by_name(tmp_path):
    picture(path := tmp_path / "success/1.png")
    path.write_bytes(path.read_bytes()[:45])
    with pytest.raises(InputError, match=r"Cannot read the picture .*1\.png"):
        read(tmp_path)


def test_paths_that_do_not_go_together_are_refused(tmp_path):
    for name in ("a/success/1.png", "b/wrist/success/1.png"):
        picture(tmp_path / name)
    with pytest.raises(InputError, match="names a folder twice"):
        read(tmp_path / "a", tmp_path / "b/../a")
    with pytest.raises(InputError, match="a has no camera 'wrist'"):
        read(tmp_path / "a", tmp_path / "b")
    (tmp_path / "a/instruction.txt").write_text("open")
    with pytest.raises(InputError, match=r"b has no instruction\.txt"):
        read(tmp_path / "a", tmp_path / "b")
