"""The docs leave out no public name, and give each signature as it is."""

import inspect
import re

import click
import pytest
from nvidia.dali import __version__, fn

import ssdcache
from ssdcache._cli import main
from ssdcache.dali import _versions
from tests.support.files import REPOSITORY
from tests.support.pages import PAGES

pytestmark = pytest.mark.quick


def text(*pages):
    return "".join((REPOSITORY / "docs" / f"{page}.md").read_text() for page in pages)


def call(name, function):
    """Return a call as the reference writes it: with defaults, but without types or `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return f"{name}{inspect.Signature(bare)}`".replace("'", '"')


PUBLIC = [
    (module, name)
    for module in (ssdcache, ssdcache.torch, ssdcache.dali, ssdcache.fsspec)
    for name in module.__all__
    if name != "readers"
]


@pytest.mark.parametrize(("module", "name"), PUBLIC, ids=[name for _, name in PUBLIC])
def test_the_reference_has_each_public_name_with_its_signature_and_members(module, name):
    thing, full = getattr(module, name), f"`{module.__name__}.{name}"
    (section,) = [one for one in text("reference").split("\n#") if f"{full}(" in one]
    maker = thing.__init__ if inspect.isclass(thing) else thing
    assert (f"{full}(...)`" if name == "DataLoader" else call(full, maker)) in section
    if not inspect.isclass(thing) or module is ssdcache.fsspec:  # whose members are fsspec's
        return
    ours = [one for one in thing.__mro__ if one.__module__.startswith("ssdcache")]
    for member in {member for one in ours for member in vars(one) if member[0] != "_"}:
        if member in ("find_classes", "make_dataset", "targets"):  # torchvision documents these
            assert f"`{member}`" in section
        elif inspect.isfunction(function := getattr(thing, member)):
            assert call(f".{member}", function) in section
        else:
            assert f".{member}`" in section


def test_each_of_dalis_readers_has_a_drop_in_or_is_listed_as_not_covered():
    reference, missing = text("reference"), text("migrating").partition("## Not covered")[2]
    drop_ins = ssdcache.dali.readers
    for name in drop_ins.__all__:
        assert re.search(rf"`readers\.{name}\b", reference)
    for prefix, module in (("", fn.readers), ("experimental.readers.", fn.experimental.readers)):
        for name, _ in inspect.getmembers(module, inspect.isfunction):
            assert name in drop_ins.__all__ or f"`{prefix}{name}`" in missing
    native = inspect.signature(fn.readers.file).parameters
    for name in inspect.signature(drop_ins.file).parameters.keys() - native.keys():
        assert f"`{name}`" in reference
    assert "dynamic mode" in missing


def test_each_setting_and_counter_is_explained():
    for name in inspect.signature(ssdcache.Cache).parameters:
        assert f"| `{name}` |" in text("reference")
    for name in ssdcache.Cache().stats():
        assert f"`{name}`" in text("diagnosing")
    code = "".join(path.read_text() for path in REPOSITORY.glob("ssdcache/**/*.py"))
    for variable in set(re.findall(r"SSDCACHE_[A-Z_]*[A-Z]\b", code)):
        assert variable in text("reference", "run", "cluster")


def test_each_command_and_option_is_explained():
    def check(group):
        for name, command in group.commands.items():
            assert re.search(rf"`(ssdcache |site )?{name}\b", pages)
            for option in command.params:
                if isinstance(option, click.Option):
                    assert any(re.search(rf"{flag}\b", pages) for flag in option.opts), option.opts
            if isinstance(command, click.Group):
                check(command)

    pages = text("reference", "run", "cluster")
    check(main)


def test_the_readme_links_to_every_page():
    links = re.findall(r"\]\(([^#)]*)", (REPOSITORY / "README.md").read_text())
    assert set(PAGES[1:]) <= {REPOSITORY / link for link in links}


def test_the_docs_name_the_tested_versions_of_dali():
    assert f"tested on DALI {_versions.tested('and')}." in text("migrating")
    assert __version__.startswith(tuple(f"{version}." for version in _versions.TESTED))
