"""Files that do not follow the format."""

import copy
import json
from contextlib import suppress

import pytest

import stagec
from stagec.errors import Location
from stagec.runtime.artifacts import container
from stagec.runtime.artifacts.functions import read_artifact
from stagec.runtime.cpu.interface import Context
from stagec.runtime.program import Launch
from stagec.runtime.records import Reader, to_json
from tests.compatibility.model import STORED

SLOT = {"sizes": [], "frames": [0]}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data[:8] + b"\x63" + data[9:], "format version 99"),
        (lambda data: data[:8] + b"\x01" + data[9:], "format version 1, which no release"),
        (lambda data: b"func.func @main()", "not a stagec artifact"),
    ],
)
def test_a_bad_file_gives_a_clear_error(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(stagec.ArtifactError, match=f"model.stagec.*{message}"):
        stagec.load(path)


def test_a_path_that_is_no_file(tmp_path):
    for path in (tmp_path, tmp_path / "absent", "a\0b"):
        with pytest.raises(stagec.ArtifactError, match="cannot be loaded"):
            stagec.load(path)


def places(data):
    """The container and the key of each value in JSON data."""
    for key, value in list(data.items() if isinstance(data, dict) else enumerate(data)):
        yield data, key
        if isinstance(value, dict | list):
            yield from places(value)


def test_a_wrong_value_anywhere_in_the_header_raises_no_other_error(path):
    contents = container.unpack(memoryview(path.read_bytes()))
    for holder, key in places(contents.header):
        right = holder[key]
        for wrong in (None, "x"):
            holder[key] = wrong
            with suppress(stagec.ArtifactError):
                read_artifact(contents)
        holder[key] = 1.5
        with pytest.raises(stagec.ArtifactError, match="malformed"):
            read_artifact(contents)
        holder[key] = right


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header.pop("linkage"), "missing required field `linkage`"),
        (lambda header: header["program"]["table"].append(99), "points past"),
        (lambda header: header["program"]["dims"].clear(), "unknown dim 'n'"),
        (lambda header: header["linkage"]["entries"].clear(), "exported functions"),
        (lambda header: header["target"].update(features="avx2"), "cannot be the features"),
        (lambda header: header["linkage"].pop("polls"), "missing required field `polls`"),
        (lambda header: header["parameters"][0].update(dtype="\udc80"), "is not a dtype"),
        (lambda header: header["parameters"][0].update(kind="\udc80"), "malformed"),
        (lambda header: header["weights"].clear(), "not declared"),
        (lambda header: header["offsets"].reverse(), "offsets"),
        (lambda header: header["parameters"].clear(), "signature"),
        (lambda header: header["target"].update(vector_bytes=0), "no vector registers"),
        (lambda header: header.update(device="cuda"), "holds code for another"),
        (lambda header: header["program"]["frames"][0]["slots"].append(SLOT), "come before it"),
    ],
)
def test_fields_must_agree(path, edit, message):
    header, sections = container.unpack(memoryview(path.read_bytes()))
    edit(header := copy.deepcopy(header))
    path.write_bytes(b"".join(container.pack(container.Contents(header, sections))))
    with pytest.raises(stagec.ArtifactError, match=message):
        stagec.load(path)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("kernel", {"kernel": 99}, "refers to what is not there"),
        ("check_indices", {"dtype": "float32"}, "refers to what is not there"),
        ("host", {"places": []}, "refers to what is not there"),
        ("call", {"function": 99}, "refers to what is not there"),
        ("call", {"table_start": 99}, "a weight that is not there"),
        ("copy", {"target": {"kind": "slot", "number": 99}}, "a slot that its frame lacks"),
    ],
)
def test_a_gpus_steps_refer_only_to_what_is_there(kind, fields, message):
    contents = container.unpack(memoryview((STORED / "sm_80.2.stagec").read_bytes()))
    entry = contents.header["gpu"]["host"]["functions"][-1]
    next(step for step in entry if step["kind"] == kind).update(fields)
    with pytest.raises(stagec.ArtifactError, match=message):
        read_artifact(contents)


def test_the_context_is_that_of_format_2():
    names = "FAILED_CHECK BAD_INDEX POOL_ENTRY POOL_STATE SCRATCH SCRATCH_STRIDE ARENA WEIGHTS"
    words = [Context[name] for name in [*names.split(), "SIZES", "OBSERVER", "HOST", "POLL"]]
    assert words == list(range(12))


def test_assembly_needs_the_llvm_ir_to_be_whole(path):
    header, sections = container.unpack(memoryview(path.read_bytes()))
    sections = {**sections, "llvm-ir": sections["llvm-ir"][:-9]}
    path.write_bytes(b"".join(container.pack(container.Contents(header, sections))))
    with pytest.raises(stagec.ArtifactError, match="LLVM IR cannot be read"):
        stagec.load(path).assembly()


def test_text_that_is_no_unicode_survives():
    """Python spells the undecodable bytes of a file's name as lone surrogates."""
    launch = Launch("kernel", "body\udc80", Location("\udc80.py", 1), 0, 0, None)
    assert Reader().read(json.loads(json.dumps(to_json(launch))), Launch) == launch


@pytest.mark.parametrize("field", ["signature", "parameters"])
def test_a_header_that_nests_too_deep(path, field):
    contents = container.unpack(memoryview(path.read_bytes()))
    for _ in range(100_000):
        contents.header[field] = [contents.header[field]]
    with pytest.raises(stagec.ArtifactError, match="malformed"):
        read_artifact(contents)
