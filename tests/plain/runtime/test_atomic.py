import os
import socket

import pytest
from support.launch import python

from petsctorch.runtime.atomic import replacing, require_writable


def test_what_cannot_be_written_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    os.symlink("loop", "loop")
    os.symlink("missing/out", "dangling")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    before = sorted(os.listdir())
    for path, words in [
        ("missing/out", "there is no folder"),
        ("dangling", "there is no folder"),
        ("file/out", "there is no folder"),
        (".", "it is a folder"),
        ("", "it is a folder"),
        ("new/", "it is a folder"),
        ("x" * 256, "File name too long"),
        ("loop", "Too many levels"),
        ("socket", "takes no output"),
        ("/proc/out", ""),  # Root's permissions say that it can.
    ]:
        with pytest.raises(OSError, match=f"cannot write {path}: .*{words}"):
            require_writable(path)
    for path in ("new", "file", "é" * 127, "/dev/null"):
        require_writable(path)
    assert sorted(os.listdir()) == before
    with replacing("é" * 127) as partial:
        partial.write_text("whole")
    assert (tmp_path / ("é" * 127)).read_text() == "whole"


def test_a_read_only_folder_a_full_disk_and_anothers_file_are_refused():
    code = """
import os, resource, tempfile
from petsctorch.runtime.atomic import require_writable

def refusal(path):
    try:
        require_writable(path)
    except OSError as error:
        return str(error)

with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    os.chdir(folder)
    os.chmod(".", 0o1777)
    os.mkdir("closed", 0o555)
    open("roots", "w").close()
    if (user := os.geteuid()) == 0:
        os.setresuid(65534, 65534, 0)
        assert "another user's file" in refusal("roots")
    assert "read-only" in refusal("closed/out")
    assert refusal("out") is None
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))
    assert "cannot write out: File too large" in refusal("out")
    os.setresuid(user, user, user)
    print(*sorted(os.listdir()))
"""
    assert python(code).stdout == "closed roots\n"
