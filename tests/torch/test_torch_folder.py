"""ImageFolder beside torchvision's, in the ways that people subclass and use that."""

import copy
import json
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

import ssdcache.torch
from tests.support.files import image_bytes, images, write
from tests.support.processes import run


def some_classes(base, root):
    class Some(base):
        def find_classes(self, directory):
            classes = super().find_classes(directory)[0][:0:-1]
            return classes, {name: 10 * label for label, name in enumerate(classes)}

    return Some(root)


def nested_and_merged_classes(base, root):
    class Nested(base):
        def find_classes(self, directory):
            assert (directory / "c0").is_dir()
            return ["x"], {"c0/deep": 0, "c2": 0, "absent": 1}

    return Nested(root, allow_empty=True)


def every_other_sample(base, root):
    class Half(base):
        def make_dataset(self, directory, class_to_idx, **options):
            return super().make_dataset(directory, class_to_idx, **options)[::2]

    return Half(str(root), is_valid_file=lambda path: not path.endswith(("3.jpg", "txt")))


def static_hook_with_other_extensions(base, root):
    class Png(base):
        @staticmethod
        def make_dataset(directory, class_to_idx, extensions, is_valid_file, allow_empty):
            return base.make_dataset(directory, class_to_idx, ".png", allow_empty=True)

    return Png(root)


def members_of_a_zip(base, root):
    class Zipped(base):
        def make_dataset(self, *arguments, **options):
            return [("inside.jpg", 3)]

    with zipfile.ZipFile(path := root.parent / "all.zip", "w") as archive:
        archive.writestr("inside.jpg", image_bytes(7))
    return Zipped(root, loader=lambda name: Image.open(zipfile.ZipFile(path).open(name)))


def with_paths_and_a_cache_of_its_own(base, root):
    class WithPaths(base):
        def __init__(self, root):
            self.cache = {}
            super().__init__(root)

        def __getitem__(self, index):
            path, label = self.imgs[index]
            return self.cache.setdefault(path, self.loader(path)), (label, path)

    return WithPaths(root)


def repeated(base, root):
    class Twice(base):
        def __len__(self):
            return 2 * super().__len__()

        def __getitem__(self, index):
            return super().__getitem__(index % len(self.samples))

    return Twice(root, target_transform=lambda label: -label)


def edited_in_place(base, root):
    data = base(root)
    random.Random(0).shuffle(data.imgs)
    data.samples[0] = (data.samples[0][0], 9)
    del data.samples[1]
    data.samples.extend(data.samples[:2])
    data.samples.sort(key=lambda sample: sample[1])
    return data


def copied_and_joined(base, root):
    data = copy.deepcopy(pickle.loads(pickle.dumps(base(root))))
    data.samples = data.samples + base(root).samples.copy() + data.samples * 2
    data.loader = lambda path: Image.open(path).convert("L")
    return data


def edited_by_c(base, root):
    data = base(root)
    list.reverse(data.imgs)
    return data


def wrapped_for_v2(base, root):
    data = base(root, v2.Grayscale(), lambda label: label + 1)
    return torchvision.datasets.wrap_dataset_for_transforms_v2(data)


def edited_wrapped_and_pickled(base, root):
    data = base(root, v2.Grayscale())
    data.samples, data.targets = data.samples[::-1], data.targets[::-1]
    return pickle.loads(pickle.dumps(torchvision.datasets.wrap_dataset_for_transforms_v2(data)))


@pytest.mark.parametrize(
    "make",
    [
        lambda base, root: base(root),
        *(some_classes, nested_and_merged_classes, every_other_sample),
        *(static_hook_with_other_extensions, members_of_a_zip, with_paths_and_a_cache_of_its_own),
        *(repeated, edited_in_place, copied_and_joined, edited_by_c),
        *(wrapped_for_v2, edited_wrapped_and_pickled),
    ],
)
def test_it_gives_what_torchvision_gives(root, make):
    write(images(root, 9, 3), {"c0/deep/é 1.PNG": image_bytes(20, "PNG"), "c1/notes.txt": b""})
    os.symlink(root / "c0/deep", root / "c2/link")
    theirs = make(torchvision.datasets.ImageFolder, root)
    ours = make(ssdcache.torch.ImageFolder, root)
    for name in ("classes", "class_to_idx", "samples", "imgs", "targets", "extensions"):
        assert json.dumps(getattr(ours, name)) == json.dumps(getattr(theirs, name)), name
    assert (ours.root, repr(ours).split(" at 0x")[0]) == (
        theirs.root,
        repr(theirs).split(" at 0x")[0],
    )
    assert isinstance(ours, torchvision.datasets.DatasetFolder) and isinstance(ours.samples, list)

    def pixels(batch):
        return [(np.array(image).tolist(), label) for image, label in batch]

    expected = list(torch.utils.data.DataLoader(theirs, 4, collate_fn=pixels))
    assert expected and list(ssdcache.torch.DataLoader(ours, 4, collate_fn=pixels)) == expected


@pytest.mark.parametrize("make", [some_classes, wrapped_for_v2, edited_wrapped_and_pickled])
def test_a_subclass_or_wrapper_is_still_cached(root, mount, make):
    source = mount(images(root, 9, 3))
    data = make(ssdcache.torch.ImageFolder, source.path)
    for opens in (len(data), 0):
        list(ssdcache.torch.DataLoader(data, collate_fn=list))
        assert source.counters()["opens"] == opens


def test_a_state_fits_whether_or_not_the_samples_were_looked_at(root):
    first, second = (
        ssdcache.torch.DataLoader(ssdcache.torch.ImageFolder(images(root, 4)), collate_fn=list)
        for _ in range(2)
    )
    next(iter(first))
    assert "samples" not in vars(first.dataset) and second.dataset.samples
    second.load_state_dict(first.state_dict())
    assert sum(1 for _ in second) == 3
    second.dataset.samples.reverse()
    with pytest.raises(ValueError, match="list of files"):
        second.load_state_dict(first.state_dict())


def test_an_edit_that_changes_nothing_gives_the_order_of_any_edited_dataset(root):
    def order(dataset):
        return list(ssdcache.torch.DistributedSampler(dataset, 2, 0, batch_size=4))

    unedited, resorted, assigned = (ssdcache.torch.ImageFolder(images(root, 40)) for _ in range(3))
    resorted.samples.sort()
    assigned.samples = list(assigned.samples)
    assert order(resorted) == order(assigned) != order(unedited)
    assert unedited.samples and order(pickle.loads(pickle.dumps(unedited))) == order(unedited)
    assert order(copy.deepcopy(unedited)) == order(unedited) != order(copy.deepcopy(resorted))


def test_it_needs_no_torchvision_and_the_loader_does_not_import_it(root):
    code = """
        import sys, ssdcache
        ssdcache.torch.DataLoader
        assert "torchvision" not in sys.modules
        sys.modules["torchvision"] = None  # as if it were not installed
        print(ssdcache.torch.ImageFolder(sys.argv[1], str)[1][1])
    """
    assert run(code, images(root, 2)) == 1
