import io
import pickle

import numpy as np
import pytest
from nvidia.dali import Pipeline, fn

import ssdcache
from ssdcache.dali import readers
from ssdcache.dali._npy import view_of
from tests.support.files import shared, write


def npy(array, version=None):
    np.lib.format.write_array(buffer := io.BytesIO(), array, version)
    return buffer.getvalue()


def arrays(reader, count, **arguments):
    pipe = Pipeline(count, 1, None)
    with pipe:
        pipe.set_outputs(reader(**{k: v() if callable(v) else v for k, v in arguments.items()}))
    return [(str(a.dtype), a.shape, a.tolist()) for a in map(np.array, pipe.run()[0])]


def same_as_native(count, **arguments):
    expected = arrays(fn.readers.numpy, count, **arguments)
    for parallel in (True, False):
        assert arrays(readers.numpy, count, parallel=parallel, **arguments) == expected


def test_real_recordings():
    same_as_native(3, file_root=str(shared("arrays")))


def test_listing_rules(root):
    names = ["z.npy", "a/1.npy", "a/.2.npy", "a/3.NPY", "a/deep/4.npy", "B/5 6.npy", "x.txt"]
    write(root, {name: npy(np.array([i])) for i, name in enumerate(names)})
    write(root, {"list": b"z.npy\n\nB/5 6.npy\n"})
    same_as_native(6, file_root=str(root))
    same_as_native(2, file_root=str(root), file_filter="*.NPY")
    same_as_native(2, file_list=str(root / "list"))
    same_as_native(2, file_root=str(root), files=["a/1.npy", "z.npy"])


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_types_shapes_and_orders(root, dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    write(root, {"c.npy": npy(array), "f.npy": npy(np.array(array, order="F"))})
    same_as_native(2, file_root=str(root))


def test_big_endian_and_later_versions(root):
    array = np.arange(6, dtype="<i4").reshape(2, 3)
    forms = [npy(array.astype(">i4")), npy(array, (2, 0)), npy(array, (3, 0))]
    forms.append(npy(np.asfortranarray(array.astype(">i4")), (3, 0)))
    write(root, {f"{i}.npy": form for i, form in enumerate(forms)})
    assert arrays(readers.numpy, 4, file_root=root) == [("int32", (2, 3), array.tolist())] * 4


@pytest.mark.parametrize("dtype", ["u1", "f2", "f8", "?"])
@pytest.mark.parametrize(
    "region",
    [
        {"roi_start": [1, 1, 1]},
        {"roi_start": [1], "roi_end": [3], "roi_axes": [-2]},
        {"rel_roi_start": [0.3] * 3, "rel_roi_shape": [0.5] * 3},
        {"rel_roi_end": [0.5, 0.5], "roi_axes": [0, 2]},
        {
            "roi_start": [-1] * 3,
            "roi_shape": [6] * 3,
            "out_of_bounds_policy": "pad",
            "fill_value": 1,
        },
        {"roi_start": [-1] * 3, "roi_shape": [6] * 3, "out_of_bounds_policy": "trim_to_shape"},
        {"roi_start": lambda: fn.constant(idata=[1, 2]), "roi_axes": [1, 2]},
    ],
)
def test_regions_of_interest(root, region, dtype):
    array = np.arange(60).reshape(3, 4, 5).astype(dtype)
    write(root, {"c.npy": npy(array), "f.npy": npy(np.asfortranarray(array))})
    same_as_native(2, file_root=str(root), **region)


def test_the_array_is_a_view_of_the_cached_bytes(root):
    data = ssdcache.Dataset(write(root, {"a.npy": npy(np.arange(100.0))}))
    _, (sample, _) = data[0], data[0]
    assert np.shares_memory(view_of(sample), sample) and view_of(sample).flags.aligned


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (npy(np.array([Trap()])), "only arrays of"),
        (npy(np.zeros(2, "i4,i4")), "only arrays of"),
        (npy(np.zeros(2, complex)), "only arrays of"),
        (pickle.dumps(Trap()), "not an NPY file"),
        (npy(np.zeros(9))[:-1], "cut short"),
        (npy(np.zeros(9))[:40], "header is damaged"),
        (npy(np.zeros(2, "f4")), "in the same batch"),
        (b"", "not an NPY file"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_named(root, contents, cause):
    write(root, {"a.npy": npy(np.zeros(2)), "bad.npy": contents})
    with pytest.raises(ValueError, match=f"{root}/bad.npy: .*{cause}"):
        arrays(readers.numpy, 2, file_root=root, parallel=False)
