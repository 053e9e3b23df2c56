import csv
import json

import pytest

from ssdcache import Cache, Dataset
from ssdcache._samples import lister, listfile
from tests.support.files import shared, write
from tests.support.processes import run
from tests.support.servers import s3_server

pytestmark = pytest.mark.quick

NUMBERED = [("a/1.jpg", 3), ("b/two words.jpg", 0)]
WORDED = [("a/1.jpg", 1), ("b/two words.jpg", 0)]
BARE = [("a/1.jpg", -1), ("b/two words.jpg", -1)]


def parsed(root, text, **options):
    write(root, {"list": text.format(root=root).encode() if isinstance(text, str) else text})
    data = Dataset(root, file_list=root / "list", **options)
    return [(data.name(i), int(data._manifest.labels[i])) for i in range(len(data))], data.classes


@pytest.mark.parametrize(
    "text",
    [
        "a/1.jpg 3\nb/two words.jpg 0\n",
        "\ufeffa/1.jpg\t3\r\n\r\n  \r\nb/two words.jpg   0  ",
        "a/1.jpg 3\rb/two words.jpg 0\r",
        "./a/1.jpg 003\n{root}/b//two words.jpg +0\n",
        "# made by a script\na/1.jpg 3\nb/two words.jpg 0\n",
        '  a\\1.jpg 3\n"b/two words.jpg" 0\n',
        "a/1.jpg,3\nb/two words.jpg,0\n",
        "a/1.jpg 3.000e+00\nb/two words.jpg 0.000e+00\n",
        'filename label\na/1.jpg 3\n"b/two words.jpg" 0\n',
        "filename label\na/1.jpg 3\nb/two words.jpg 0\n",
        "Filename,Label,Species\na/1.jpg,3,x\nb/two words.jpg,0,y\n",
        '\ufeffWeeds 2019;;\r\n;;\r\nID;"CLASS";File Name\r\n'
        '1;3.0;"a/1.jpg"\r\n;;\r\n2; 0 ;b/two words.jpg',
        "path\ttarget\tnote\na/1.jpg\t3\nb/two words.jpg\t0\tx\n",
        'note,image,label\n"x,\ny",a/1.jpg,3\n,b/two words.jpg,0\n',
        "3 a/1.jpg\n0 b/two words.jpg\n",
        "\ufeff# by hand\r\n 3\ta/1.jpg \r\n\r\n0\tb/two words.jpg",
        'label path\n3, a\\1.jpg\n0;"b/two words.jpg"\n',
        "ImagePaths,Classes\na/1.jpg,3\nb/two words.jpg,0\n",
        ",path,label\n0,a/1.jpg,3\n,path,label\n1,b/two words.jpg,0\n",
    ],
)
def test_numbered_lists_as_people_save_them(root, text):
    assert parsed(root, text) == (NUMBERED, [])


@pytest.mark.parametrize(
    "text",
    [
        "a/1.jpg wild rose\nb/two words.jpg daisy\n",
        "a/1.jpg\twild rose\nb/two words.jpg\tdaisy\n",
        "class id,filepaths,labels,data set\n"
        "1,a/1.jpg,wild rose,train\n0,b/two words.jpg,daisy,test\n",
        'file,class\na/1.jpg,"wild rose"\nb/two words.jpg,daisy\n',
    ],
)
def test_text_labels_are_numbered_in_sorted_order(root, text):
    assert parsed(root, text) == (WORDED, ["daisy", "wild rose"])


@pytest.mark.parametrize("header", ["", "Filename\n"])
def test_no_labels(root, header):
    assert parsed(root, header + "a/1.jpg\nb/two words.jpg\n") == (BARE, [])


def test_what_looks_like_a_header_but_is_a_dali_line_stays_a_sample(root):
    assert parsed(root, "image\t3\nx,path,y 4\n#a 5\n")[0] == [
        ("image", 3),
        ("x,path,y", 4),
        ("#a", 5),
    ]
    assert parsed(root, "a.jpg 1\npath,x 2\n")[0] == [("a.jpg", 1), ("path,x", 2)]


def test_the_source_settles_whether_a_first_word_is_a_label(root):
    write(root, dict.fromkeys(["01 Intro.mp3", "Intro.mp3", "a/1.jpg", "b/two words.jpg"], b""))
    assert parsed(root, "00 Lost.mp3\n01 Intro.mp3\n")[0] == [
        ("00 Lost.mp3", -1),
        ("01 Intro.mp3", -1),
    ]
    assert parsed(root, "my photos/1.jpg\n")[0] == [("my photos/1.jpg", -1)]
    assert parsed(root, "a/1.jpg\ta/1.png\n") == ([("a/1.jpg", 0)], ["a/1.png"])
    assert parsed(root, "rose a/1.jpg\ndaisy b/two words.jpg\n") == (WORDED, ["daisy", "rose"])
    text = "wild rose,a/1.jpg\ndaisy,b/two words.jpg\n"
    assert parsed(root, text) == (WORDED, ["daisy", "wild rose"])


def test_names_that_are_not_utf8(root):
    assert parsed(root, b"caf\xe9.jpg 1\n")[0] == [("caf\udce9.jpg", 1)]


def test_named_columns(root):
    text = "photo;label;kind\na/1.jpg;5;y\nb/two words.jpg;6;x\n"
    assert parsed(root, text, name_column="Photo", label_column="kind") == (WORDED, ["x", "y"])
    with pytest.raises(ValueError, match="line 1: there is no column 'sort'"):
        parsed(root, text, name_column="photo", label_column="sort")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg 1\n\nb.jpg\n", "line 3: it has no label, but line 1 has the number 1"),
        ("a.jpg 1\nb.jpg cat\n", "line 2: it has the text 'cat'"),
        ("a.jpg 1\nb.jpg 1.5\n", "line 2: the label 1.5 is a number, but not a whole one"),
        ("a.jpg 4294967297\n", "line 1: .* does not fit in 32 bits"),
        ("one two\n", "line 1: cannot tell the name from the label"),
        ("a.jpg,1,x\n", "line 1: cannot tell .* add a header"),
        ("photo,kind\na.jpg,1\n", "line 1: cannot tell .* name_column"),
        ("path,file,label\na,b,1\n", "line 1: 'path' and 'file' could each be the name"),
        ("path,width,height\na.jpg,1,2\n", "line 1: none of the columns .* label_column"),
        ("path,label\na.jpg,1\nb.jpg,\n", "line 3: the label is empty"),
        ("path,label\na.jpg,1\n,2\n", "line 3: the name is empty"),
        ("path,label\na,b.jpg,1\n", "line 2: it has more cells"),
        ('path,label,note\na.jpg,1,"x\nb.jpg,2,y\n', "line 2: a quote opens here"),
        ("a.jpg,1\npath,label\nb.jpg,2\n", "line 1: this looks like a sample"),
        ("a.jpg 1\n".encode("utf-16"), "line 1: .*Save it as UTF-8"),
        ("a.jpg 1\n" + "x" * 20_000 + " 1\n", "line 2: it is longer than the limit of 16384"),
        ("x" * 5_000_000, "line 1: it is longer than the limit"),
        ("a.jpg 1\n" * 200_000 + "b.jpg\n", "line 200001: it has no label"),
        ("path,label\na.jpg,1\nTotal,1\n", "line 3: this looks like a total"),
        ("1 a.jpg\n2 b.jpg\nc.jpg 3\n", "line 3: other lines have a label and then a name"),
        ("".join(f"{i} {i}.jpg\n" for i in range(30)), "line 1: .* may be a row number"),
        ("7\t2.0\ta.jpg\n", "line 1: .* may be a row number"),
        ("", "lists no files"),
        ("\n\n", "lists no files"),
        ("path,label\n", "lists no files"),
    ],
    ids=range(25),
)
def test_what_is_ambiguous_names_the_file_the_line_and_the_cause(root, text, message):
    with pytest.raises(ValueError, match=f"{root}/list,? {message}"):
        parsed(root, text)


def test_too_many_samples_are_refused_before_parsing(root, monkeypatch):
    monkeypatch.setattr("ssdcache._samples.lister.MOST_SAMPLES", 10)
    with pytest.raises(ValueError, match="past the limit of 10 lines"):
        parsed(root, "one two\n" * 12)


def test_an_edited_list_is_read_again_even_when_the_data_is_immutable(root, tmp_path):
    cache = Cache(immutable=True)
    for name in ("a.jpg", "b.jpg"):
        write(tmp_path, {"list": f"{name} 1".encode()})
        assert Dataset(root, file_list=tmp_path / "list", cache=cache).name(0) == name


def test_real_lists(root):
    with open(table := shared("lists/deepweeds-labels.csv")) as file:
        rows = list(csv.DictReader(file))
    expected = [(row["Filename"], int(row["Label"])) for row in rows]
    assert parsed(root, table.read_bytes())[0] == expected
    species = sorted({row["Species"] for row in rows})
    assert parsed(root, table.read_bytes(), label_column="species")[1] == species
    text = shared("lists/dali-image-list.txt").read_text()
    assert parsed(root, text)[0] == [(n, int(y)) for n, y in map(str.split, text.splitlines())]


def test_names_that_an_ascii_locale_cannot_spell(root):
    code = """
        import json, sys, ssdcache
        root, bucket, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
        assert sys.getfilesystemencoding() == "ascii"
        cache, name = ssdcache.Cache(storage_options=options), "\\xe9/\\u732b.jpg"
        found = [cache.read(f"{root}/{name}")]
        for top in (root, bucket):
            for how in ({"file_list": f"{root}/list.txt"}, {"files": [name]}, {}):
                data = ssdcache.Dataset(top, file_filters="*.jpg", cache=cache, **how)
                found.append(bytes(data[0][0]))
        print(json.dumps([one.decode() for one in found]))
    """
    write(root, {"é/猫.jpg": b"cat", "list.txt": "é/猫.jpg 1\n".encode()})
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    with s3_server() as s3:
        s3.put("é/猫.jpg", b"cat")
        assert run(code, root, s3.root, json.dumps(s3.options), env=locale) == ["cat"] * 7


def test_a_list_that_an_older_parser_read_is_parsed_again(root, monkeypatch):
    write(root, {"a": b"1", "list.txt": b"a 1\n"})
    with monkeypatch.context() as older:
        older.setattr(lister, "REVISION", lister.REVISION - 1)
        older.setattr(listfile, "encode", lambda names: [b"misread"])
        assert Dataset(file_list=root / "list.txt").name(0) == "misread"
    assert Dataset(file_list=root / "list.txt").name(0) == "a"


LOOKALIKES = ["cafe\u0301 noir", "café\xa0noir", "café  noir", "\ufeffcafé\u202fnoir\u200b"]


@pytest.mark.parametrize("other", LOOKALIKES)
def test_labels_that_look_the_same_are_one_class(root, other):
    labels, names = ["tea", other, "café noir", "Tea"], ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]
    write(root, dict.fromkeys(names, b""))
    found = [Dataset(root, files=names, labels=labels)]
    for top, mark in (("filename,label\n", ","), ("", " "), ("", "\t")):
        text = top + "".join(f"{name}{mark}{label}\n" for name, label in zip(names, labels))
        found.append(Dataset(file_list=write(root, {"list": text.encode()}) / "list"))
    for data in found:
        assert [y for _, y in data] == [2, 1, 1, 0] and data.classes == ["Tea", "café noir", "tea"]


def test_a_label_with_one_spelling_keeps_it_and_its_number(root):
    labels = ["f", "e\u0301", " ", "", "a\u200db", "ab"]
    data = Dataset(write(root, {"a": b""}), files=["a"] * 6, labels=labels)
    assert data.classes == sorted(labels) and [data.classes[y] for _, y in data] == labels


def test_a_number_stays_one_beside_an_invisible_character(root):
    write(root, {"a.jpg": b"", "list": "a.jpg 10\xa0\na.jpg \u200e9\n".encode()})
    assert [y for _, y in Dataset(file_list=root / "list")] == [10, 9]


@pytest.mark.parametrize("labels", [["Boeing 747", "Boeing 737"], ["Boeing 747", "Airbus"]])
def test_a_text_label_after_a_tab_may_end_with_a_number(root, labels):
    text = f"a 1.jpg\t{labels[0]}\nb.jpg\t{labels[1]}\n"
    assert parsed(root, text) == ([("a 1.jpg", 1), ("b.jpg", 0)], labels[::-1])
    with pytest.raises(ValueError, match="line 1: cannot tell the name from the label"):
        parsed(root, "a.jpg\t3\t5\n")
