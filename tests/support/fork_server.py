"""A program that imports torch, and then does each task on its input in a fork of itself.

A fork acts as `python -c` or `python -m` would, and ends as any Python does.
"""

import gc
import json
import os
import runpy
import sys

import torch  # noqa: F401

gc.freeze()  # Or a fork's first collection would copy all that was imported.
for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    (flag, program, *arguments), environment, folder, streams = json.loads(line)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR), number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv[:] = flag, *arguments
    sys.path.insert(0, folder)
    if flag == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = type(sys)("__main__")
        exec(program, vars(main))
    break
