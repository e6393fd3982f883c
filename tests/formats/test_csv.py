"""Tables as programs, editors and spreadsheets save them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import distgpu
from distgpu.formats import csv_lines

VALUES = [[1.5, -2.25], [3, 4e-5], [1250.5, 0]]
CLEAN = "id,a,b\nx,1.5,-2.25\ny,3,4e-5\nz,1250.5,0\n"
BARE = "1.5,-2.25\n3,4e-5\n1250.5,0\n"
X = np.random.default_rng(0).standard_normal((300, 5))


def read(tmp_path, text, **options):
    (path := tmp_path / "x.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    rows = distgpu.open(path, **options)
    return np.asarray(rows).tolist(), rows.ids and np.asarray(rows.ids).tolist()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\x1a",
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n").replace("\ny", "  \ny"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=|\n" + CLEAN.replace(",", "|"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", " , ").upper().replace("X", "x").replace("Y", "y").replace("Z", "z"),
        CLEAN.replace("\n", ",\n"),
        '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
        "Embeddings of March,,\n,,\n" + CLEAN + ",,\n,,\n",
        "# made by hand\nA title\n\n" + CLEAN,
        'id,note,a,b\nx,"one,\n""two""",1.5,-2.25\ny,,3,4e-5\nz,caf\xe9,1250.5,0\n'.encode(
            "cp1252"
        ),
        'id,v\nx,"[1.5, -2.25]"\ny,"[ 3.\n 4e-5 ]"\nz,"[1250.5,0]"\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text, id_column="id") == (VALUES, ["x", "y", "z"])
    assert read(tmp_path, text) == (VALUES, None)


@pytest.mark.parametrize(
    "text",
    [
        BARE,
        BARE.replace("\n", ",\n"),
        "# a,b\n" + BARE,
        "x," + BARE.rstrip().replace("\n", "\ny,"),
        '"a" "b"\n"r" ' + BARE.rstrip().replace(",", " ").replace("\n", '\n"s" '),
    ],
)
def test_a_table_needs_no_names(tmp_path, text):
    assert read(tmp_path, text) == (VALUES, None)


def test_what_pandas_and_numpy_write_by_default(tmp_path, small_pieces):
    path = tmp_path / "x.csv"
    for write in [
        lambda: np.savetxt(path, X),
        lambda: np.savetxt(path, X, delimiter=",", header="a,b,c,d,e"),
        lambda: pd.DataFrame(X).to_csv(path, index=False),
        lambda: pd.DataFrame(X, [f"doc{row}" for row in range(300)]).to_csv(path),
    ]:
        write()
        assert_array_equal(distgpu.open(path), X, strict=True)
    pd.DataFrame(X).to_csv(path)
    with pytest.raises(ValueError, match="'' may not belong"):
        distgpu.open(path)
    assert_array_equal(distgpu.open(path, id_column="").ids, np.arange(300), strict=True)
    assert_array_equal(distgpu.open(path, "[0-9]*"), X)


@pytest.mark.parametrize(
    ("last", "expected"), [("7", 7), ("7.0", 7), ("007", "007"), ("7a", "7a"), ("1" * 20, "1" * 20)]
)
def test_ids_are_integers_only_if_all_of_them_are(tmp_path, small_pieces, last, expected):
    text = "id,a,b\n" + "5,1.5,2.5\n" * 1000 + f"{last},1,2\n"
    ids = read(tmp_path, text, id_column="id")[1]
    assert (ids[0], ids[-1]) == (type(expected)(5), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            CLEAN.replace("3,", ","),
            r"Row 1 of .*x.csv \(line 3\) has a null or empty value in .*'a'",
        ),
        ("Title\n" + CLEAN.replace("\ny,3", "\n\ny,N/A"), r"Row 1 .*line 5\) has 'N/A' in column"),
        (CLEAN.replace("1250.5", '"1,250.5"'), r"line 4\) has '1,250.5' .* not a plain number"),
        ("a,b,c\n$1,2.5,3.5\n$2,4.5,5.5\n", r"has '\$1' in column 'a'"),
        ("a,b,c\n,2.5,3.5\n,4.5,5.5\n", "empty value in column 'a'"),
        (CLEAN + "w,1", r"Row 3 .* has 2 cells, where others have 3"),
        ("1.5\n" + BARE, r"Row 0 .* has 1 cells"),
        ("1.5,NA\n" + BARE, r"Row 0 .* has 'NA'"),
        (CLEAN + CLEAN, r"line 5\) has 'a'"),
        (CLEAN + "Total,1255,-2.25\n", "called 'Total'"),
        (CLEAN.replace("y", '5" disk'), "Line 3 .* a quote"),
        (CLEAN.replace("x", '"x'), "Line 2 .* a quote"),
        ("a;b\n1,250;2,500\n3,750;4\n", "may mark decimals or thousands"),
        ("0,1,2\n5,3,9\n7,7,1\n", "holds names or values"),
        ("1,0.5,0.25\n2,0.75,0.5\n", "'0' may not belong with '1', '2'"),
        ("a,a\n1.5,2.5\n", "several columns named 'a'"),
        ('v\n"[1.5 ... 2.5]"\n', r"has '\.\.\.' in column 'v'"),
        ('v\n"[1, 2]"\n"[1, 2]"\n"[1]"\n', "Row 2 .* has 1 values"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("id,a,b\n", "has no rows"),
        ("", "has no rows"),
    ],
)
def test_any_other_table_gets_a_message_with_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, text)


def test_a_row_may_be_longer_than_a_block_but_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_lines, "BLOCK_BYTES", 100)
    text = CLEAN.replace("y", "y" * 3000)
    assert read(tmp_path, text) == (VALUES, None)
    monkeypatch.setattr(csv_lines, "LONGEST_ROW_BYTES", 1000)
    with pytest.raises(ValueError, match=r"line 3 .* over the limit"):
        read(tmp_path, text)
