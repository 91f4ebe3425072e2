import json
import math
import random
import struct
import zlib

import numpy as np
import pytest
from standalone.saved_samples import example

from braze.ir.attention import Band
from braze.ir.types import TensorType, dtype_named
from braze.runtime.executable import migrations
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.file_format import MAGIC, DamagedError, LaterFormatError, deserialise, records, serialise
from braze.runtime.executable.kernel import LoaderSpec, WorkDimensions
from braze.runtime.target import H100


@pytest.mark.parametrize("kind", records())
def test_every_record_comes_back(kind):
    value = example(kind)
    read = deserialise(serialise(value), kind)
    assert read == value and repr(read) == repr(value)


def test_values_that_compare_equal_stay_distinct():
    value = ((1,), (1.0,), (True,), (0.0,), (-0.0,), (math.inf, math.nan), Band(1, 2), (1, 2), "a", b"a")
    assert repr(deserialise(serialise(value), tuple)) == repr(value)


@pytest.mark.parametrize("name", ["bool", "int4", "uint64", "float8_e4m3fn", "bfloat16", "complex128"])
def test_element_types(name):
    type = TensorType((np.int64(3),), dtype_named(name))
    assert deserialise(serialise(type), TensorType) == type


def test_a_shared_image_is_stored_and_read_once():
    image = np.random.default_rng(0).bytes(100_000)
    kernels = tuple(LoaderSpec("cubin", bytes(bytearray(image)), f"k{index}", 1) for index in range(20))
    data = serialise(Executable("f", H100, (), (), (), kernels))
    assert len(data) < 1.1 * len(image)
    assert len({id(kernel.image) for kernel in deserialise(data, Executable).kernels}) == 1


def test_any_damage_is_noticed():
    data = serialise(example(Executable))
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    for damaged in [*flipped, *(data[:at] for at in range(len(data))), data + b"\0"]:
        with pytest.raises(DamagedError):
            deserialise(damaged, Executable)


def test_other_types_are_refused():
    with pytest.raises(DamagedError, match="holds a Target"):
        deserialise(serialise(H100), Executable)
    with pytest.raises(TypeError, match="cannot hold a builtin_function"):
        serialise((print,))


def test_classes_are_known_by_their_bare_names():
    names = [record.__name__ for record in records()]
    assert len({*names, "tuple", "frozenset", "dtype", "bytes"}) == len(names) + 4


def sealed(table, version, data=b""):
    """As the manual describes the format."""
    rest = struct.pack("<IQQ", version, len(table), len(data)) + table + data
    return MAGIC + struct.pack("<I", zlib.crc32(rest)) + rest


def record(name, version, **fields):
    rows = [["tuple", *value] for value in fields.values()] + [[name, *([n] for n in range(len(fields)))]]
    return sealed(json.dumps({"fields": {name: list(fields)}, "rows": rows, "root": [len(fields)]}).encode(), version)


def test_fields_may_be_reordered_and_added():
    data = record("WorkDimensions", migrations.version(), items=(4, 5, 6), groups=(1, 2, 3))
    assert deserialise(data, WorkDimensions) == WorkDimensions((1, 2, 3), (4, 5, 6))


def test_migrations_apply_in_order_from_the_version_of_the_file(monkeypatch):
    def rename_class(name, fields):
        return {"Launch": "WorkDimensions"}.get(name, name), fields

    def reverse_axes(name, fields):
        return name, {"groups": fields["blocks"][::-1]} if name == "WorkDimensions" else fields

    monkeypatch.setattr(migrations, "MIGRATIONS", [rename_class, lambda *record: record, reverse_axes])
    wanted = WorkDimensions((3, 2, 1))
    old = [record("Launch", 1, blocks=(1, 2, 3)), record("WorkDimensions", 3, blocks=(1, 2, 3)), serialise(wanted)]
    assert [deserialise(data, WorkDimensions) for data in old] == [wanted] * 3
    with pytest.raises(LaterFormatError, match="has format 5, and this release of Braze reads up to 4"):
        deserialise(record("Unheard", 5), WorkDimensions)


def test_a_malformed_table_with_a_right_checksum_is_read_or_refused():
    data, rng, refused = serialise(example(Executable)), random.Random(0), 0
    table, blobs = data[32:].rsplit(b"]}", 1)
    for _ in range(3000):
        at, insert = rng.randrange(len(table)), rng.choice([b"", b"9", b"-", b"[", b'"', b"\xff", b",[]", b",{}"])
        mutated = table[:at] + insert + table[at + rng.randrange(3) :] + b"]}"
        try:
            deserialise(sealed(mutated, migrations.version(), blobs), Executable)
        except DamagedError as error:
            refused += "table is malformed" in str(error)
    assert 2000 < refused < 3000
