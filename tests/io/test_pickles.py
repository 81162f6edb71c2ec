"""Pickled arrays of every protocol are read exactly. No other content runs code, crashes or uses much memory."""

import argparse
import io
import itertools
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch

from splatkin.io.pickles import read_pickle, read_torch_checkpoint
from splatkin_dev.samples import serialize_legacy_torch
from splatkin_dev.smpl_files import PickledInstance, encode_python2_pickle, make_chumpy_array

ARRAY = np.arange(24.0).reshape(2, 3, 4) - 7.3
MATRIX = np.array([[0, 1.5, 0, 0], [0, 0, 0, 0], [-2, 0, 0, 3]])
DENSE_ENTRIES = {
    "c_order": ARRAY,
    "fortran": np.asfortranarray(ARRAY),
    "permuted": ARRAY.transpose(1, 0, 2),
    "big_endian": ARRAY.astype(">f4"),
    "every_byte": np.arange(256, dtype=np.uint8),
    "empty": np.zeros((0, 3), np.uint32),
    "flags": np.array([True, False]),
    "genders": np.array(["m", "f"]),
    "scalar": np.float32(2.5),
    "nested": {"people": [ARRAY, ARRAY], 3: (None, True, -(2**70), 0.25, "it's")},
}
SPARSE_ENTRIES = {layout: scipy.sparse.coo_matrix(MATRIX).asformat(layout) for layout in ("csc", "csr", "coo")}


@pytest.fixture
def read_pickle_bytes(tmp_path):
    # Each call uses a new file, because overwriting one waits for a disk flush.
    paths = (tmp_path / f"{index}.pkl" for index in itertools.count())

    def read_pickle_bytes(content, *keys):
        path = next(paths)
        path.write_bytes(content)
        return read_pickle(path, *keys)

    return read_pickle_bytes


def make_chumpy_select(array, indices, **attributes):
    state = {"a": make_chumpy_array(array), "idxs": np.array(indices), **attributes}
    return PickledInstance("chumpy.reordering.Select", state)


def make_sparse_matrix(layout="csr", **changes):
    state = {"_shape": (2, 3), "data": np.ones(2), "indices": np.array([0, 2]), "indptr": np.array([0, 1, 2])}
    return PickledInstance(f"scipy.sparse.{layout}.{layout}_matrix", state | changes)


@pytest.mark.parametrize(
    ("serialize", "protocol"),
    [*itertools.product([encode_python2_pickle], range(3)), *itertools.product([pickle.dumps], range(6))],
)
def test_read_pickle_reads_arrays_and_sparse_matrices(read_pickle_bytes, serialize, protocol):
    content = serialize(DENSE_ENTRIES | SPARSE_ENTRIES | {"unrequested": np.array({"a": {1}})}, protocol)
    actual = read_pickle_bytes(content, *DENSE_ENTRIES, *SPARSE_ENTRIES, "missing")
    np.testing.assert_equal(actual, DENSE_ENTRIES | dict.fromkeys(SPARSE_ENTRIES, MATRIX))
    assert actual["every_byte"].dtype == np.uint8


@pytest.mark.parametrize("protocol", range(3))
def test_read_pickle_converts_chumpy_objects(read_pickle_bytes, protocol):
    slice_indices = np.arange(24).reshape(2, 3, 4)[:, :, :2].ravel()
    entries = {
        "ch": make_chumpy_array(ARRAY),
        "flat": make_chumpy_select(ARRAY, [5, 1]),
        "slice": make_chumpy_select(ARRAY, slice_indices, preferred_shape=(2, 3, 2)),
    }
    expected = {"ch": ARRAY, "flat": ARRAY.ravel()[[5, 1]], "slice": ARRAY[:, :, :2]}
    np.testing.assert_equal(read_pickle_bytes(encode_python2_pickle(entries, protocol), *entries), expected)


def test_read_pickle_sums_duplicate_sparse_entries(read_pickle_bytes):
    matrix = scipy.sparse.coo_array(([1.0, 2.0], ([1, 1], [0, 0])), (2, 2))
    np.testing.assert_equal(read_pickle_bytes(pickle.dumps({"a": matrix}), "a")["a"], matrix.toarray())


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_read_pickle_rejects_disallowed_function_in_unrequested_entry(read_pickle_bytes, tmp_path, protocol):
    class CreatesFileWhenUnpickled:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    with pytest.raises(ValueError, match=r"names '_?io\.open'"):
        read_pickle_bytes(pickle.dumps({"a": ARRAY, "b": CreatesFileWhenUnpickled()}, protocol), "a")
    assert not (tmp_path / "executed").exists()


def test_read_pickle_reads_tensor_views(read_pickle_bytes):
    tensor = torch.tensor(ARRAY)
    views = {"slice": tensor[1:, ::2].mT, "half": tensor.half(), "empty": tensor[:0], "scalar": tensor[1, 2, 3].long()}
    expected = {name: view.numpy() for name, view in views.items()}
    np.testing.assert_equal(read_pickle_bytes(pickle.dumps(views), *views), expected)


def test_read_torch_checkpoint_reads_legacy_format_and_rejects_invalid_files():
    tensor = torch.tensor(ARRAY)
    tensors = {
        "state_dict": torch.nn.BatchNorm1d(3).state_dict(),
        "slice": tensor[1:, ::2].mT,
        "parameter": torch.nn.Parameter(tensor),
    }
    content = serialize_legacy_torch(tensors | {"args": argparse.Namespace(size=256)})
    actual = read_torch_checkpoint(io.BytesIO(content))
    assert actual.pop("args") == {"size": 256}
    torch.testing.assert_close(actual, tensors, rtol=0, atol=0)
    for length in range(0, len(content), 7):
        with pytest.raises(ValueError, match="truncated"):
            read_torch_checkpoint(io.BytesIO(content[:length]))
    with pytest.raises(ValueError, match="could run code"):
        read_torch_checkpoint(io.BytesIO(serialize_legacy_torch(torch.nn.Linear(2, 2))))


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_read_torch_checkpoint_reads_earliest_tensor_and_parameter_encodings():
    class LegacyTensor:
        def __reduce__(self):
            return torch.FloatTensor, (), (torch.arange(9.0).storage(), 1, (2, 2), (4, 2))

    class LegacyParameter:
        def __reduce__(self):
            return torch.nn.Parameter, (), (LegacyTensor(), None, None, True, False)

    content = serialize_legacy_torch({"a": LegacyTensor(), "b": LegacyParameter()})
    expected = torch.load(io.BytesIO(content), weights_only=False)
    torch.testing.assert_close(read_torch_checkpoint(io.BytesIO(content)), expected)


def serialize_tensor_view(storage_size, offset, shape, strides):
    class TensorView:
        def __reduce__(self):
            rebuild_tensor, (storage, *_) = torch.zeros(storage_size).__reduce_ex__(4)
            return rebuild_tensor, (storage, offset, shape, strides, False, {})

    return pickle.dumps({"a": TensorView()})


def make_exponential_list(depth):
    """Return a nested list with 2 ** `depth` leaves, whose pickle has a size linear in `depth`."""
    nested = [0]
    for _ in range(depth):
        nested = [nested, nested]
    return nested


# Each case's file content and the expected error message.
INVALID_FILES = {
    "empty": (b"", "empty"),
    "text": (b"hello\n", "not a pickle"),
    "list": (pickle.dumps([1]), "must contain a dictionary"),
    "INST opcode": (b"(ios\ngetcwd\n.", "plain arrays"),
    "dotted attribute": (b"cnumpy\nndarray.tofile\n.", "names"),
    "overlong string": (b"T" + struct.pack("<i", 2**31 - 1), "truncated"),
    "overlong bytes": (b"\x96" + struct.pack("<Q", 2**33), "truncated"),
    "large memo index": (b"Nr" + struct.pack("<I", 2**30) + b".", "must contain a dictionary"),
    "array without data": (b"}Va\ncnumpy\nndarray\n(I4000000000\ntRs.", "expected plain data"),
    "bytes from a length": (b"}Va\nc__builtin__\nbytes\n(I4000000000\ntRs.", "corrupt"),
    "nested tuple key": (b"})" + b"\x85" * 5000 + b"Ns.", "key"),
    "cyclic list": (b"}Va\n]q\x00h\x00as.", "corrupt"),
    "exponential list": (pickle.dumps({"a": make_exponential_list(60)}), "expand to"),
    "repeated array": (pickle.dumps({"a": [np.zeros(2**15)] * 20_000}, 2), "expand to"),
    "empty storage": (serialize_tensor_view(0, 0, (30, 30), (30, 1)), "outside its storage"),
    "large offset": (serialize_tensor_view(4, 2, (3,), (1,)), "outside its storage"),
    "large stride": (serialize_tensor_view(4, 0, (2**17 + 1,), (2**39,)), "outside its storage"),
    "object dtype": (pickle.dumps({"a": np.array([{}])}), "must contain numbers or text"),
    **{
        name: (encode_python2_pickle({"a": value}), message)
        for name, value, message in [
            ("large matrix", make_sparse_matrix(_shape=(2, 10**9)), "expand to"),
            ("negative size", make_sparse_matrix(_shape=(2, -3)), "invalid array shape"),
            ("large column", make_sparse_matrix(indices=np.array([0, 3])), "out of range"),
            ("negative column", make_sparse_matrix(indices=np.array([0, -1])), "out of range"),
            ("large indptr", make_sparse_matrix(indptr=np.array([0, 1, 2**40])), "out of range"),
            ("decreasing indptr", make_sparse_matrix(indptr=np.array([0, 2, 1])), "non-decreasing"),
            ("large row", make_sparse_matrix("coo", row=np.array([0, 2]), col=np.array([0, 0])), "out of range"),
            ("large chumpy index", make_chumpy_select(ARRAY, [24]), "out of range"),
        ]
    },
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_pickle_rejects_invalid_file_in_bounded_memory(read_pickle_bytes, monkeypatch, name):
    # Exhausting the default budget is slow under tracemalloc.
    monkeypatch.setattr("splatkin.io.pickles.MAX_PICKLE_EXPANSION_BYTES", 1 << 20)
    content, message = INVALID_FILES[name]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            read_pickle_bytes(content, "a")
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 8 << 20
    finally:
        tracemalloc.stop()


def test_read_pickle_rejects_too_many_opcodes(read_pickle_bytes, monkeypatch):
    monkeypatch.setattr("splatkin.io.pickle_parser.MAX_PICKLE_OPCODES", 1000)
    with pytest.raises(ValueError, match="too many"):
        read_pickle_bytes(b"}" * 2000 + b".")
