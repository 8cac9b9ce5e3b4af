"""Artifacts and cache entries.

The checksum must find any damage. A header whose checksum is renewed must be read or refused, but
it is trusted to describe its machine code, which is run only if that description is as it was.
"""

import hashlib
import json
import os
import struct
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import stagec
from stagec import Accelerator
from stagec.compiler.cache import lookup, memory
from stagec.runtime.arrays.memory import aligned
from stagec.runtime.artifacts import container
from tests.deploying import model
from tests.gpu import test_deploying as gpu_model
from tests.gpu.harness import simulated_gpus
from tests.gpu.simulator.memory import address_space
from tests.stress.damage.commands import run_command
from tests.stress.damage.mutations import edit_bytes, edit_json

_PREAMBLE = struct.Struct("<8sQQQ32s")
#: The fields of a header that say nothing about the machine code.
_ONLY_FOR_PYTHON = {"name", "signature", "quantization", "graph_names"}

address_space()  # The simulator reserves more than the cap on memory, so it must come first.


def exported(run, **options):
    with tempfile.TemporaryDirectory() as folder:
        run.export(Path(folder, "artifact"), **options)
        return Path(folder, "artifact").read_bytes()


@cache
def _cpu_artifact(has_weights):
    return exported(model.stage().compile(model.WEIGHTS), weights=has_weights)


@cache
def _gpu_artifact():
    return exported(gpu_model.compiled(Accelerator(0, "sm_80")))


def _header_of(data):
    return json.loads(data[_PREAMBLE.size :][: _PREAMBLE.unpack_from(data)[2]])


def _with_other_header(rng, data):
    header_end = _PREAMBLE.size + _PREAMBLE.unpack_from(data)[2]
    header = data[_PREAMBLE.size : header_end]
    if rng.random() < 0.1:
        header = edit_bytes(rng, header)
    elif rng.random() < 0.5:
        header = edit_json(rng, json.loads(header))
    else:  # Each field has the same chance here, however small it is.
        fields = json.loads(header)
        key = rng.choice(list(fields))
        value = edit_json(rng, fields.pop(key))
        header = b'%s, "%s": %s}' % (json.dumps(fields).encode()[:-1], key.encode(), value)
    header = header.ljust(aligned(len(header)))
    rest = header + data[header_end:]
    lengths = len(header), _PREAMBLE.size + len(rest)
    version, checksum = container.FORMAT_VERSION, hashlib.sha256(rest).digest()
    return _PREAMBLE.pack(container.MAGIC, version, *lengths, checksum) + rest


def _try_artifact(rng, path, original, call, check):
    is_forged = rng.random() < 0.8
    path.write_bytes((_with_other_header if is_forged else edit_bytes)(rng, original))
    path.chmod(rng.choice([0o600, 0o400]))  # A read-only file is mapped.
    if not is_forged:
        check(stagec.load(path))
        return "right"
    run_command("inspect", path, *rng.choice([[]] * 8 + [["--module"], ["--assembly"]]))
    run = stagec.load(path)
    run.export(path.with_name("again"))
    header, right = (_header_of(data) for data in (path.read_bytes(), original))
    if any(header.get(key) != right[key] for key in right.keys() - _ONLY_FOR_PYTHON):
        return "read"
    call(run)
    return "ran"


def try_artifact(rng, folder):
    def call(run):
        return model.call(run.bind(model.WEIGHTS))

    original = _cpu_artifact(rng.random() < 0.7)
    return _try_artifact(rng, folder / "a", original, call, lambda run: model.check(call(run)))


def try_gpu_artifact(rng, folder):
    def call(run):
        return run(gpu_model.X, gpu_model.ROWS)

    with simulated_gpus(1):
        return _try_artifact(rng, folder / "a", _gpu_artifact(), call, gpu_model.assert_right)


@cache
def _cache_entry():
    staged = model.stage()
    staged.compile()
    (path,) = Path(os.environ["STAGEC_CACHE_DIR"]).glob("*.entry")
    return staged, path, path.read_bytes()


def try_cache_entry(rng, folder):
    """A damaged entry is never an error."""
    staged, path, original = _cache_entry()
    path.write_bytes(edit_bytes(rng, original))
    memory.clear()
    try:
        run = staged.compile(model.WEIGHTS)
    except stagec.StagecError as error:
        raise AssertionError(f"the entry was not replaced: {error}") from error
    model.check(model.call(run))
    return "right"


def try_cache_header(rng, folder):
    """An entry that does not follow the format is a miss."""
    staged, path, original = _cache_entry()
    path.write_bytes(_with_other_header(rng, original))
    memory.clear()
    with mock.patch.object(lookup, "_compile", side_effect=_Miss):
        try:
            lookup.executable_for(staged._program)
        except _Miss:
            return "refused"
        except stagec.StagecError as error:
            raise AssertionError(f"the entry was not replaced: {error}") from error
    return "read"


class _Miss(Exception):
    """Stands for the compile that follows a miss, which would take most of the time."""
