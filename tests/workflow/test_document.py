import pytest

from distgpu.workflow.document import MAX_BYTES, parse_yaml, read_document

TEXT = "output: résultats\nsteps:\n  - name: a  # first\n    tol: 1e-4\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "w.yaml").write_text(TEXT, encoding, newline=newline)
    expected = {"output": "résultats", "steps": [{"name": "a", "tol": 1e-4}]}
    assert read_document(tmp_path / "w.yaml").values == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("1.5E3", 1500.0),
        (".5", 0.5),
        ("010", 10),
        ("-1_000", -1000),
        ("1:30", "1:30"),
        ("2026-01-31", "2026-01-31"),
        ("'12'", "12"),
        ("a\N{NO-BREAK SPACE}b\N{EN DASH}c", "a\N{NO-BREAK SPACE}b\N{EN DASH}c"),
        ("yes", True),
        ("null", None),
    ],
)
def test_scalars_mean_what_they_look_like(text, value):
    parsed = parse_yaml(text, "file").values
    assert (parsed, type(parsed)) == (value, type(value))


def test_a_merged_key_may_be_set_again():
    parsed = parse_yaml("- &first {name: a, tol: 0}\n- {<<: *first, name: b}", "file").values
    assert parsed[1] == {"name": "b", "tol": 0}


NESTED_ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line 3, column 1: 'a' is already set on line 1"),
        ("steps:\n\t- name: a", "line 2, column 1: YAML does not allow a tab"),
        ("a:\N{NO-BREAK SPACE}1\nb: 2", "line 1.*takes the no-break space here for text"),
        ("a: out\N{NO-BREAK SPACE}", "line 1.*no-break space"),
        ("a: \N{LEFT DOUBLE QUOTATION MARK}out", "line 1.*left double quotation mark"),
        ("steps:\n  \N{EN DASH} name: a", "line 2.*en dash"),
        ("a:1\nb: 2", "line 2.*a plain space follows the colon"),
        ("a: 1\nb:2\nc: 3", "from line 2.*a colon and a space after each key"),
        ("a:\n  - b: 1\n  c: 2", "line 3.*Check the indent"),
        ("a: !!python/name:len", "tags are not supported"),
        ("a: &a [*a]", "no whole value has this anchor"),
        ("data: *.zarr", "line 1.*Put a pattern in quotes"),
        ("data: {{ path }}", "a key must be a plain name"),
        (NESTED_ALIASES, "more than 100,000 values"),
        ("[" * 2000, "nested more than 32 deep"),
        ("a: 1\n---\na: 2", "single document"),
        (TEXT.encode("cp1252"), "Save it as UTF-8"),
        (TEXT.encode("utf-16-le"), "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_are_named(content, message):
    with pytest.raises(ValueError, match=message):
        parse_yaml(content, "file")


@pytest.mark.parametrize("value", ["'hunter2", "*hunter2", "!hunter2", "hunter2: x", "@hunter2"])
def test_a_faulty_line_is_not_quoted(value):
    with pytest.raises(ValueError, match="line 1") as raised:
        parse_yaml(f"secret: {value}", "file")
    assert "hunter2" not in str(raised.value)


def test_what_is_not_a_small_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"w\.yaml does not exist"):
        read_document(tmp_path / "w.yaml")
    with pytest.raises(ValueError, match="is a folder"):
        read_document(tmp_path)
    (tmp_path / "w.yaml").write_bytes(b"#" * (MAX_BYTES + 1))
    with pytest.raises(ValueError, match="is over"):
        read_document(tmp_path / "w.yaml")
