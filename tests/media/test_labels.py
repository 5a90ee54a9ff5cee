"""Tests the parsing of label files in the formats that models are distributed with."""

import json

import pytest
from neonlite.media.labels import parse_labels

NAMES = [f"bird {index}, Avis {index}" if index % 3 else f"bird {index}" for index in range(1000)]
NAMES[0] = "tench, Tinca tinca"


def format_lines(template, start=0, names=NAMES):
    """Return one line for each of `names`. In `template`, {0} is the index, counted from `start`, and {1} the name."""
    return "".join(template.format(index, name) + "\n" for index, name in enumerate(names, start))


LABEL_FILES = {
    "plain": format_lines("{1}"),
    "with a background": "background\n" + format_lines("{1}"),
    "blank lines": "\n" + format_lines("{1}\n"),
    "one blank line": format_lines("{1}", names=NAMES[:50]) + " \n" + format_lines("{1}", names=NAMES[50:]),
    "numbered from 0": format_lines("{0} {1}"),
    "numbered from 1": format_lines("{0}: {1}", 1),
    "as a list": format_lines("{0}. {1}", 1),
    "numbered with a background": "0:background\n" + format_lines("{0}:{1}", 1),
    "CSV": "index,mid,display_name\r\n" + format_lines('{0},/m/x{0},"{1}"\r'),
    "CSV with no quotes": "id,label\n" + format_lines("{0},{1}"),
    "CSV with other headings": "Nr;Tier\n" + format_lines("{0};{1}"),
    "CSV with no header": format_lines('{0},"{1}"'),
    "tabs": "Class Name\tcount\n" + format_lines("{1}\t7"),
    "a heading": "label\n" + format_lines("{1}"),
    "JSON list": json.dumps(NAMES, indent="\t"),
    "JSON of Keras": json.dumps({i: [f"n{i}", name] for i, name in enumerate(NAMES)}),
    "JSON by name": json.dumps({name: i for i, name in enumerate(NAMES)}),
    "JSON of a configuration": json.dumps({"size": 3, "id2label": dict(enumerate(NAMES))}),
    "JSON records": json.dumps({"categories": [{"id": i, "name": name} for i, name in enumerate(NAMES, 1)]}),
    "Python": repr(dict(enumerate(NAMES))),
    "YAML": "stride: 32\nnames:\n" + format_lines("  {0}: {1}"),
    "YAML list": "# birds\n" + format_lines("- {1}"),
    "YAML list under a key": "nc: 1000\nclasses:\n" + format_lines("  - {1}"),
    "YAML with quotes": format_lines('{0}: "{1}"'),
    "YAML by name": "".join(reversed(format_lines("{1}: {0}").splitlines(keepends=True))),
    "one quoted column": '"label"\n' + format_lines('"{1}"'),
    "one column under a title": "Birds of 2024\n\nname\n" + format_lines('"{1}"'),
    "CSV with a title and empty rows": "Birds,,\n,,\nid,name,note\n" + format_lines('{0},"{1}",') + ",,\n",
    "CSV in reverse with other headings": "Nr;Tier\n"
    + "".join(reversed(format_lines("{0};{1}").splitlines(keepends=True))),
    "CSV with float indices": "id,name\n" + format_lines('{0}.0,"{1}"'),
    "comment": "# birds\n" + format_lines("{1}"),
    "label map with CR": format_lines('item {{\r  id: {0}\r  name: "{1}"\r}}', 1).replace("\n", "\r"),
    "label map": format_lines('item {{\n  name: "/m/{0}"\n  id: {0}\n  display_name: "{1}"\n}}', 1),
}


@pytest.mark.parametrize("class_count", [1000, 1001])
@pytest.mark.parametrize("file_format", LABEL_FILES)
def test_each_class_gets_its_name(file_format, class_count):
    labels = parse_labels(LABEL_FILES[file_format].encode(), class_count, "labels")
    assert [labels[index + class_count - 1000] for index in range(1000)] == NAMES


@pytest.mark.parametrize(
    ("text", "class_count", "expected"),
    [
        ("cat\n\n\ndog\n", 4, {0: "cat", 1: "", 2: "", 3: "dog"}),
        ("0 cat\n3 dog", 5, {0: "cat", 3: "dog"}),
        ("???\ncat\ndog", 2, {0: "cat", 1: "dog"}),
        ("0\n1\n2", 3, {0: "0", 1: "1", 2: "2"}),
        ('["yes", "no", "\\ud83d\\udc08"]', 3, {0: "yes", 1: "no", 2: "\U0001f408"}),
        ("1 coin\n2 coins\n3 coins", 3, {0: "1 coin", 1: "2 coins", 2: "3 coins"}),
        ("1 cat\n2 dog\n3 bird", 3, {0: "cat", 1: "dog", 2: "bird"}),
        ("50 cent\n1 euro", 2, {0: "50 cent", 1: "1 euro"}),
        ("dog 1\ncat 0", 2, {0: "cat", 1: "dog"}),
        ("grade 1\ngrade 0", 2, {0: "grade 1", 1: "grade 0"}),
        ('{"crane": 0, "cat": 1, "crane": 2}', 3, {0: "crane", 1: "cat", 2: "crane"}),
        ("name\naddress", 2, {0: "name", 1: "address"}),
        ('#\n,\n"\na', 4, {0: "#", 1: ",", 2: '"', 3: "a"}),
        ("cat, dog, bird", 3, {0: "cat", 1: "dog", 2: "bird"}),
        ("1: cat\n2: dog", None, {0: "cat", 1: "dog"}),
        ("[PAD]\n[UNK]", 2, {0: "[PAD]", 1: "[UNK]"}),
    ],
)
def test_index_gaps_and_ambiguous_names(text, class_count, expected):
    assert parse_labels(text.encode(), class_count, "labels") == expected


@pytest.mark.parametrize(
    ("text", "class_count", "message"),
    [
        ("cat\ndog", 3, "has 2 labels, but the model has 3 classes"),
        ("cat\ndog\nbird", 2, "has 3 labels"),
        (format_lines("{1}", names=NAMES[:80]), 90, "has 80 labels"),
        ("background\n" + format_lines("{1}", names=NAMES[1:]), 1001, "has 1000 labels"),
        ("0 cat\n7 dog", 3, "numbered from 0 to 7"),
        ('{"cat": "dog"}', 1, "no list or table"),
        ('["cat", ', 1, "no list or table"),
        ("\n\n", 1, "holds no labels"),
        ("id,name\n0,cat\n0,dog", 2, "index 0 has two names"),
        ("id,name\n0,\n1,", 2, "column 'name' is empty"),
        ("id,name\n0,cat\nx,dog\n2,bird", 3, "has no index in column 'id'"),
        ("1: cat\n2: dog", 5, "has 2 labels"),
    ],
    ids=range(12),
)
def test_malformed_or_mismatched_labels_are_rejected(text, class_count, message):
    with pytest.raises(ValueError, match=message):
        parse_labels(text.encode(), class_count, "labels")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_supported_encodings_give_the_same_names(encoding):
    names = ["Bär", "Möwe", "caballo", "pájaro", "café"]
    assert parse_labels("\r\n".join(names).encode(encoding), 5, "labels") == dict(enumerate(names))


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le"])
def test_unsupported_encoding_is_rejected(encoding):
    with pytest.raises(ValueError, match="save it as UTF-8"):
        parse_labels("猫\n犬\n鳥".encode(encoding), 3, "labels")
