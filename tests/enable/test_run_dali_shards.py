"""Under `run`, the WebDataset reader gives DALI's samples, whatever else the tars hold."""

import random
import tarfile

import pytest
from nvidia.dali import Pipeline, fn

import ssdcache
from tests.support.archives import hard_link, link, tar_bytes, wds2idx
from tests.support.files import write
from tests.support.pipelines import built, listed, samples

ODD = """
    .hidden ._0.jpg ./._1.jpg d/._2.cls d/.DS_Store d/.jpg README d/LICENSE 3 __meta__/4.jpg
    __meta__.jpg in.tar
"""


def odd_members(pick):
    members = [
        (f"{number}.{extension}", pick.randbytes(pick.randint(1, 600)))
        for number in range(pick.randint(2, 6))
        for extension in ("jpg", "cls")
    ]
    odd = [(name, tar_bytes({"9.jpg": name.encode()})) for name in ODD.split()]
    for member in pick.sample([*odd, ("d", None), ("8.jpg", link("0.jpg"))], pick.randint(1, 4)):
        members.insert(pick.choice([0, pick.randint(0, len(members))]), member)
    return [*members, ("7.jpg", hard_link("0.jpg"))]


def pipeline(reader=fn.readers.webdataset, settings=None, **arguments):
    return built(lambda: listed(reader(name="R", **arguments)), 3, seed=3, **settings or {})


def compare(root, is_swapped=True, **arguments):
    def history(pipe):
        return pipe.reader_meta("R"), samples(pipe, 16)

    expected = history(pipeline(**arguments))
    with ssdcache.enable(root):
        assert history(pipe := pipeline(**arguments)) == expected
        assert (type(pipe) is not Pipeline) == is_swapped


@pytest.mark.parametrize("seed", range(8))
def test_odd_members_make_the_samples_that_they_make_for_dali(root, seed):
    pick = random.Random(seed)
    write(root, {f"{number}.tar": tar_bytes(odd_members(pick)) for number in range(3)})
    paths = [str(root / f"{number}.tar") for number in range(3)]
    # One beside its tar lacks the hidden members, and DALI does not look there.
    indexes = [str(wds2idx(path, None if seed % 2 else f"{path}.list")) for path in paths]
    for index_paths in (None, indexes):
        compare(
            root,
            paths=paths,
            index_paths=index_paths,
            ext=pick.choice([["jpg"], ["jpg", "cls"], ["jpg;_1.jpg"]]),
            missing_component_behavior=pick.choice(["", "skip"]),
            random_shuffle=pick.random() < 0.5,
        )


def test_a_tar_without_a_file_is_one_empty_sample(root):
    write(root, {"0.tar": tar_bytes({"d": None}), "1.tar": tar_bytes({"a.jpg": b"a"})})
    compare(root, paths=[f"{root}/0.tar", f"{root}/1.tar"], ext="jpg")


def test_the_lines_of_an_edited_index_are_the_samples(root):
    members = {f"{n}.{kind}": f"{kind} of {n}".encode() for n in range(6) for kind in "ab"}
    path = write(root, {"s.tar": tar_bytes(members)}) / "s.tar"
    lines = wds2idx(path).read_text().splitlines()[1:]
    edits = {
        "filtered": lines[1::2],
        "reordered": lines[::-1],
        "repeated": lines + lines[3:],
        "split": [" ".join(line.split()[at : at + 4]) for line in lines for at in (0, 4)],
    }
    for name, edited in edits.items():
        (index := root / name).write_text("\n".join([f"v1.2 {len(edited)}", *edited, ""]))
        compare(root, paths=str(path), index_paths=str(index), ext=["a", "b"])


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("keys", [["猫", "犬"], ["x" * 120, "y"]])
def test_names_that_dali_misreads_are_left_to_it(root, capsys, form, keys):
    write(root, {"s.tar": tar_bytes({f"{key}.jpg": key.encode() for key in keys}, form)})
    compare(root, form == tarfile.GNU_FORMAT, paths=f"{root}/s.tar", ext="jpg")
    assert ("again in GNU format" in capsys.readouterr().err) == (form == tarfile.PAX_FORMAT)


@pytest.mark.parametrize("reader", [fn.readers.webdataset, ssdcache.dali.readers.webdataset])
def test_a_checkpoint_goes_on_with_the_samples_that_it_was_saved_with(root, reader):
    members = {name: name.encode() for name in ["README", *(f"{n}.jpg" for n in range(9))]}
    chosen = {"paths": f"{write(root, {'s.tar': tar_bytes(members)})}/s.tar", "ext": "jpg"}
    order = {} if reader is fn.readers.webdataset else {"placement": "native"}
    with ssdcache.enable(root):
        first = pipeline(reader, settings := {"enable_checkpointing": True}, **chosen, **order)
        assert first.epoch_size("R") == (9 if order else 10) and samples(first, 2)
        resumed = pipeline(settings=settings | {"checkpoint": first.checkpoint()}, **chosen)
        assert samples(resumed, 8) == samples(first, 8)
