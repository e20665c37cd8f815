"""The readers against SciPy, on clean, re-saved and damaged files."""

import bz2
import gzip
import io
import re
import tarfile
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from support.damage import damaged, memory_capped

from petsctorch.io import matrix_market
from petsctorch.io.formats import open_stored, vector_writer
from petsctorch.io.stored import VectorStream, naming_file

CLEAN = """%%MatrixMarket matrix coordinate real general
% a comment
3 3 4
1 1 1.5000e-03
2 2 -2.5000e+02
3 1 4.0000e-100
3 3 7.2500e+00
"""
MEANT = np.array([[1.5e-3, 0, 0], [0, -250, 0], [4e-100, 0, 7.25]])


def read(path, vector=False, parts=1):
    with naming_file(path):
        stored = open_stored(path, vector=vector)
        cuts = np.linspace(0, stored.shape[0], parts + 1).astype(int)
        return np.vstack([stored.read_rows(*cuts[i : i + 2]).toarray() for i in range(parts)])


def saved(folder, content):
    path = folder / "system"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def petsc_bytes(dense, index=">i4", scalar=">f8"):
    csr = scipy.sparse.csr_array(dense)
    numbers = [[1211216, *csr.shape, csr.nnz], np.diff(csr.indptr), csr.indices]
    return np.concatenate(numbers).astype(index).tobytes() + csr.data.astype(scalar).tobytes()


def written_by(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


RESAVED = {
    "clean": CLEAN,
    "gzipped": gzip.compress(CLEAN.encode()),
    "gzipped in parts": gzip.compress(CLEAN[:60].encode()) + gzip.compress(CLEAN[60:].encode()),
    "windows": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "windows, gzipped": gzip.compress(b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode()),
    "powershell": CLEAN.encode("utf-16"),
    "big-endian": ("\ufeff" + CLEAN.replace("comment", "\u4e0a\u0a0d")).encode("utf-16-be"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "big-endian with no mark, gzipped": gzip.compress(CLEAN.encode("utf-16-be")),
    "old mac": CLEAN.replace("\n", "\r"),
    "dos end": CLEAN + "\x1a",
    "latin-1 comment": CLEAN.replace("comment", "café").encode("latin-1"),
    "fortran D": re.sub(r"e([-+])", r"D\1", CLEAN),
    "fortran long exponent": CLEAN.replace("e-100", "-100"),
    "fortran list": "".join(f"   {line}\n" for line in CLEAN.upper().splitlines()),
    "commas": re.sub(r"(\d) ", r"\1,", CLEAN),
    "tabs and blank lines": CLEAN.replace(" ", "\t").replace("\n", "\n\n"),
    "no last line end": CLEAN.strip(),
    "indices as floats": CLEAN.replace("3 1 4", "3.000e+00 1.000e+00 4"),
    "repeated entry": CLEAN.replace("3 3 4", "3 3 5").replace("3 3 7.25", "3 3 7\n3 3 0.25"),
}


@pytest.mark.parametrize("content", RESAVED.values(), ids=RESAVED)
def test_resaved_text_reads_like_clean(tmp_path, content):
    np.testing.assert_array_equal(read(saved(tmp_path, content), parts=2), MEANT)


@given(
    size=st.integers(1, 9),
    parts=st.integers(1, 4),
    symmetry=st.sampled_from(["general", "symmetric", "skew-symmetric", "hermitian"]),
    dense=st.booleans(),
    chunk=st.sampled_from([40, 1 << 21]),
)
def test_text_agrees_with_scipy(tmp_path, monkeypatch, size, parts, symmetry, dense, chunk):
    monkeypatch.setattr(matrix_market, "_CHUNK_CHARACTERS", chunk)
    random = np.random.default_rng(size)
    a = random.normal(size=(size, size)) * (random.random((size, size)) < 0.6)
    a = {
        "general": a,
        "symmetric": a + a.T,
        "skew-symmetric": a - a.T,
        "hermitian": a + a.T + 1j * (a - a.T),
    }[symmetry]
    stored = a if dense else scipy.sparse.coo_array(a)
    path = saved(tmp_path, written_by(scipy.io.mmwrite, stored, symmetry=symmetry))
    np.testing.assert_array_equal(read(path, parts=parts), a)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz_in_every_layout(tmp_path, layout):
    a = scipy.sparse.csr_array(np.kron([[1, 2], [0, 3]], np.ones((3, 3), int)))
    path = saved(tmp_path, written_by(scipy.sparse.save_npz, a.asformat(layout)))
    np.testing.assert_array_equal(read(path, parts=4), a.toarray())
    assert open_stored(path).block_size == (a.tobsr().blocksize[0] if layout == "bsr" else 1)


@pytest.mark.parametrize("index", [">i4", ">i8"])
@pytest.mark.parametrize("scalar", [">f8", ">c16"])
def test_petsc_files_from_any_build(tmp_path, index, scalar):
    a = MEANT * (1 + 2j if scalar == ">c16" else 1)
    vector = np.array([1211214, 3], index).tobytes() + a[2].astype(scalar).tobytes()
    index_set = np.array([1211218, 2, 0, 1], index).tobytes()
    path = saved(tmp_path, index_set + petsc_bytes(a, index, scalar) + vector)
    np.testing.assert_array_equal(read(path, parts=4), a)
    np.testing.assert_array_equal(read(path, vector=True, parts=2)[:, 0], a[2])


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
def test_a_vector_may_be_a_row_or_a_column(tmp_path, shape):
    b = np.array([1, 0, 3]).reshape(shape)
    contents = [written_by(np.save, b)]
    if b.ndim == 2:
        contents += [written_by(scipy.io.mmwrite, form) for form in (b, scipy.sparse.coo_array(b))]
    for content in contents:
        assert read(saved(tmp_path, content), vector=True, parts=2).tolist() == [[1], [0], [3]]


@pytest.mark.parametrize("ending", [".npy", ".mtx", ".MTX.GZ", ".bin"])
@pytest.mark.parametrize("factor", [1, 1j])
def test_written_vectors_read_back_exactly(tmp_path, ending, factor):
    x = factor * np.random.default_rng(0).normal(size=7)
    stream = VectorStream(7, x.dtype, np.dtype("i4"), np.split(x, [3, 3]))
    path = saved(tmp_path, written_by(vector_writer(f"x{ending}"), stream))
    np.testing.assert_array_equal(read(path, vector=True)[:, 0], x)


WHOLE = {
    "text": CLEAN.strip().encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "petsc": petsc_bytes(MEANT),
    "npz": written_by(scipy.sparse.save_npz, scipy.sparse.csr_array(MEANT)),
    "npy": written_by(np.save, MEANT),
}


@pytest.mark.parametrize("content", WHOLE.values(), ids=WHOLE)
def test_a_file_cut_at_any_byte_is_refused(tmp_path, content):
    for length in range(len(content)):
        with pytest.raises(ValueError, match=r"system: .*(truncated|empty|not a Matrix|header)"):
            read(saved(tmp_path, content[:length]))


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def read_or_refuse(folder, content):
    """Return the matrix, or None after an error of one line that names the file."""
    path = saved(folder, content)
    try:
        with memory_capped(), naming_file(path):
            stored = open_stored(path)
            # As the loader does, which has its own tests of other shapes.
            if not 0 < stored.shape[0] == stored.shape[1] <= stored.entries:
                return None
            return stored.read_rows(0, stored.shape[0]).toarray()
    except (ValueError, OSError) as error:
        assert str(error).startswith(f"{path}: ") and "\n" not in str(error)
        return None


@pytest.mark.parametrize("kind", WHOLE)
def test_an_altered_file_gives_a_matrix_or_one_line(tmp_path, kind):
    found = [read_or_refuse(tmp_path, content) for content in damaged(WHOLE[kind], 400)]
    matrices = [matrix for matrix in found if matrix is not None]
    assert len(matrices) < 200
    if kind in ("gzip", "npz"):  # The others have no checksum.
        assert all(np.array_equal(matrix, MEANT) for matrix in matrices)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_wrong_arrays_in_a_sound_archive_give_a_matrix_or_one_line(tmp_path, layout):
    content = written_by(scipy.sparse.save_npz, scipy.sparse.csr_array(MEANT).asformat(layout))
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for name, member in members.items():
        # Most of a member is its header, so the values get their own share of the damage.
        values = [member[:128] + altered for altered in damaged(member[128:], 15)]
        for altered in [*damaged(member, 15), *values]:
            matrix = read_or_refuse(tmp_path, zipped(members | {name: altered}))
            assert matrix is None or matrix.shape == (3, 3)


@pytest.mark.parametrize("dtype", [">f8", ">f4", "<f2", ">i2", "?"])
def test_numpy_files_in_any_type_and_order(tmp_path, dtype):
    a = np.asfortranarray([[1, 1], [0, 1]], dtype)
    arrays = {"data": a[a != 0], "indices": np.array([0, 1, 1], ">i8"), "indptr": [0, 2, 3]}
    for content in written_by(np.save, a) + written_by(np.save, a[0]), npz_with(**arrays):
        np.testing.assert_array_equal(read(saved(tmp_path, content), parts=2), a)


def npz_with(**changes):
    arrays = {"format": "csr", "shape": [2, 2], "data": [1.0, 2], "indices": [0, 1]}
    return written_by(np.savez, **arrays | {"indptr": [0, 1, 2]} | changes)


def npz_announcing(shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    data = written_by(np.lib.format.write_array_header_1_0, header)
    return zipped({"data.npy": data, "format.npy": written_by(np.save, b"csr")})


REFUSED = {
    r"line 5, '2 2 NaN', is not finite": CLEAN.replace("-2.5000e+02", "NaN"),
    r"line 7, '3 3 1e999', is not finite": CLEAN.replace("7.2500e+00", "1e999"),
    r"line 4 should hold 3 numbers.*with a point": CLEAN.replace("1.5", "1,5"),
    r"line 5 should hold 3 numbers, not '2 2 \*\*\*'": CLEAN.replace("-2.5000e+02", "***"),
    r"line 4.* counts from 1": CLEAN.replace("1 1 1", "0 0 1"),
    r"line 6.* outside the 3 × 3": CLEAN.replace("3 1 4", "3 9 4"),
    r"not a whole number": CLEAN.replace("3 1 4", "3 1.5 4"),
    r"line 7: more entries than the 3 declared": CLEAN.replace("3 3 4", "3 3 3"),
    r"truncated: it has 4 of 90,000,000": CLEAN.replace("3 3 4", "3 3 90000000"),
    r"too many: the limit": CLEAN.replace("3 3 4", f"3 3 {10**15}"),
    r"line 3 should give the rows": CLEAN.replace("3 3 4", "-3 3 4"),
    r"only a pattern": CLEAN.replace("real", "pattern"),
    r"both sides": CLEAN.replace("general", "symmetric").replace("2 2 -", "1 3 -"),
    r"not a Matrix Market": "1 2\n3 4\n",
    r"far more text": gzip.compress(CLEAN.encode() + (b"%" * 999 + b"\n") * 20_000, 1),
    r"line 8 is longer": CLEAN + " " * (1 << 22),
    r"gunzip": gzip.compress(WHOLE["petsc"]),
    r"truncated: its header announces": np.array([1211216, *[2**31 - 1] * 3], ">i4").tobytes(),
    r"holds no matrix": np.array([1211214, 0], ">i4").tobytes(),
    r"never loaded": written_by(np.save, scipy.sparse.eye_array(2)),
    r"damaged \(.*ind": npz_with(indices=[0, 7]),
    r"not a matrix from scipy": written_by(np.savez, a=MEANT),
    r"truncated: an array of shape \(1000000000000,\)": npz_announcing((10**12,)),
    r"indptr decreases": npz_with(indptr=[0, 10**8, 0]),
    r"indices holds float64": npz_with(indices=[0.5, 1]),
    r"far outside": npz_with(format="dia", data=[[1.0, 1]], offsets=[2**40]),
    r"more than an array of shape \(2, 2\)": WHOLE["npy"].replace(b"(3, 3)", b"(2, 2)"),
    r"within an array's header": b"\x93NUMPY\2\0\xff\xff\xff\xff",
    r"line 4.* skew-symmetric": CLEAN.replace("general", "skew-symmetric"),
    r"zip archive of \['a.mtx'\]": zipped({"a.mtx": CLEAN}),
    r"tar archive": gzip.compress(tarfile.TarInfo("a/a.mtx").tobuf() + CLEAN.encode()),
    r"bzip2": bz2.compress(CLEAN.encode()),
    r"MATLAB file": written_by(scipy.io.savemat, {"a": MEANT}),
    r"object of class 1211221": np.array([1211221, 0], ">i4").tobytes() + WHOLE["petsc"],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    with memory_capped(), pytest.raises(ValueError, match=f"system: .*{cause}"):
        read(saved(tmp_path, REFUSED[cause]))
