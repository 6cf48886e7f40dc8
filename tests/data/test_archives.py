import concurrent.futures
import gzip
import io
import shutil
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import pytest

import forms
import support
from classifier import cli, text
from classifier.data import cache, unpacked
from classifier.data.sources import archives
from classifier.errors import UserError
from support import load, snapshot


def tar(*members, path="a.tar"):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                info.type, info.linkname = content
            else:
                info.size = len(content)
            archive.addfile(info, io.BytesIO(content) if info.size else None)
    return path


def zipped(*members):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return "a.zip"


def test_jobs_unpack_it_once_and_again_when_it_changes():
    path = zipped(("a/1", b"x"), ("b\\2", b"y"))
    with concurrent.futures.ThreadPoolExecutor(4) as jobs:
        (folder,) = set(jobs.map(lambda _: archives.unpacked(path, "cache"), range(8)))
    assert snapshot(folder) == {"a/1": b"x", "b/2": b"y"}
    Path(folder, "a/1").write_text("seen")
    assert snapshot(archives.unpacked(path, "cache"))["a/1"] == b"seen"
    assert snapshot(archives.unpacked(zipped(("c", b"z")), "cache")) == {"c": b"z"}


def test_links_within_a_tar_are_files():
    links = [("b/hard", (tarfile.LNKTYPE, "a/1")), ("b/soft", (tarfile.SYMTYPE, "../a/1"))]
    folder = archives.unpacked(tar(("a/1", b"x"), *links), "cache")
    assert snapshot(folder) == dict.fromkeys(["a/1", "b/hard", "b/soft"], b"x")


@pytest.mark.parametrize(
    "make",
    [
        lambda: zipped(("../../../../../outside", b"x")),
        lambda: zipped(("a\\..\\..\\outside", b"x")),
        lambda: tar((str(Path("outside").resolve()), b"x")),
        lambda: tar(("up", (tarfile.SYMTYPE, str(Path().resolve()))), ("up/outside", b"x")),
        lambda: tar(("secret", (tarfile.LNKTYPE, "../../../../../a.tar"))),
    ],
)
def test_nothing_is_written_or_linked_outside_the_cache(make):
    with pytest.raises(UserError, match="is outside the archive"):
        archives.unpacked(path := make(), "cache")
    assert list(snapshot(".")) == [path]


def test_an_archive_past_a_limit_is_refused_by_what_it_states(monkeypatch):
    info = tarfile.TarInfo("huge")
    for info.size, message in ((2**40, "over 200 GiB"), (2**30, "over 100 times")):
        Path("a.tgz").write_bytes(gzip.compress(info.tobuf()))
        with pytest.raises(UserError, match=message):
            archives.unpacked("a.tgz", "cache")
    monkeypatch.setattr(archives, "MAX_FILES", 2)
    for write in (tar, zipped):
        with pytest.raises(UserError, match="over 2 files"):
            archives.unpacked(write(*[(str(n), b"x") for n in range(3)]), "cache")
    assert not snapshot("cache")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_cut_off_archive_gives_no_part_of_its_images(kind):
    path = Path(shutil.make_archive("a", kind, forms.class_folders(forms.photos())))
    whole = path.read_bytes()
    ends = [0, 1536, len(whole) // 2048 * 512]
    if kind != "tar":  # A plain tar ends in padding, which may be cut off without harm.
        ends.append(len(whole) - 5)
    for end in ends:
        path.write_bytes(whole[:end])
        with pytest.raises(UserError, match=r"cannot be read.*copy it again"):
            load(data_dir=path)


def zipped_in(encoding, name, extra=b""):
    """Writes a zip as Windows does: with names in a code page, and without the UTF-8 flag."""
    stand_in = b"Q" * len(name.encode(encoding))
    member = zipfile.ZipInfo(stand_in.decode())
    member.extra = extra
    data = Path(zipped((member, b"x"))).read_bytes()
    Path("a.zip").write_bytes(data.replace(stand_in, name.encode(encoding)))
    return "a.zip"


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("café", "utf-8"),
        ("café", "cp850"),
        ("собаки и кошки", "cp866"),
        ("正常的产品", "gbk"),
        ("フクロウの写真①", "cp932"),
    ],
)
def test_names_in_a_zip_that_does_not_state_their_encoding(name, encoding, caplog):
    assert list(snapshot(archives.unpacked(zipped_in(encoding, name), "cache"))) == [name]
    assert (name in caplog.text) == (encoding != "utf-8")


def test_a_wrong_guess_at_a_zips_names_is_shown_by_every_job_and_can_be_put_right(caplog):
    zipped_in("gbk", "狗")
    for _ in range(2):
        caplog.clear(), text.warn_once.cache_clear()
        (garbled,) = snapshot(archives.unpacked("a.zip", "cache"))
        assert repr(garbled) in caplog.text
    assert list(snapshot(archives.unpacked("a.zip", "cache", "gbk"))) == ["狗"]


def test_a_zips_unicode_path_field_gives_the_name():
    value = struct.pack("<BI", 1, zlib.crc32("猫".encode("gbk"))) + "猫".encode()
    path = zipped_in("gbk", "猫", struct.pack("<HH", 0x7075, len(value)) + value)
    assert list(snapshot(archives.unpacked(path, "cache"))) == ["猫"]


def test_deflate64_is_named():
    data = Path(zipped(("a", b"x"))).read_bytes()
    at = data.index(b"PK\1\2") + 10
    Path("a.zip").write_bytes(data[:at] + b"\x09" + data[at + 1 :])
    with pytest.raises(UserError, match=r"Deflate64.*Unpack it"):
        archives.unpacked("a.zip", "cache")


def test_unused_archives_are_evicted_and_cleared_and_those_in_use_are_kept(monkeypatch, capsys):
    def cached():
        return sorted(path.name for path in Path(".cache").rglob("*.zip"))

    support.write_photos("photos", count=2)
    for name in "abcd":
        shutil.make_archive(name, "zip", "photos")
    for name in "abc":
        support.load(data_dir=f"{name}.zip")
    home = cache.folder()
    (a, size), (b, _), _ = unpacked.sizes(home).items()
    assert size == sum(map(len, support.snapshot("photos").values()))
    # The jobs that used these two archives end.
    unpacked.release(a)
    unpacked.release(b)
    monkeypatch.setattr(unpacked, "MAX_UNUSED_BYTES", size)
    support.load(data_dir="d.zip")
    assert cached() == ["b.zip", "c.zip", "d.zip"]
    assert cli.execute(cli.parse(["cache", "--clear"])) == 0
    assert cached() == ["c.zip", "d.zip"] and "in use" in capsys.readouterr().out
    assert len(support.load(data_dir="b.zip", validation_fraction=0)["train"]) == 6
    for entry in unpacked.sizes(home):
        unpacked.release(entry)
    assert cli.execute(cli.parse(["cache", "--clear"])) == 0
    assert not support.snapshot(".cache")
