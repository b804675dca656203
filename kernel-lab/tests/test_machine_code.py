"""What the compilers made of the kernels. A result can be right and slow, and this needs no GPU to notice."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import version

triton = pytest.importorskip("triton")


def cuobjdump(*arguments):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    path = f"{tool.parent}{os.pathsep}{os.environ['PATH']}"  # for nvdisasm
    return subprocess.check_output(
        [tool, *arguments], text=True, env={**os.environ, "PATH": path}, stderr=subprocess.PIPE
    )


def assert_moves_16_bytes_and_spills_nothing(code):
    assert re.search(r"LDG\S*\.128", code) and re.search(r"STG\S*\.128", code)
    assert not re.search(r"\b(LDL|STL)\b", code)


def test_the_triton_kernels_compile_for_every_architecture(kernel, tmp_path):
    version("triton-cuda", kernel)  # skips if the sources are missing
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, "-m", "offline_gpu", tmp_path], cwd=Path(__file__).parent, env=environment, check=True
    )
    for capability in (80, 90, 100, 120):
        names = {file.name.split("-")[1] for file in tmp_path.glob(f"{capability}-*")}
        assert names == {"vector_add_kernel", "whole_rows_kernel", "chunked_kernel", "transpose_kernel"}
    for file in tmp_path.glob("90-*"):
        assert_moves_16_bytes_and_spills_nothing(cuobjdump("-sass", file))


def test_the_cuda_kernels_use_whole_packs(kernel):
    variant = Path(kernel.__file__).parent
    if "9.0+PTX" not in json.loads((variant / "metadata.json").read_bytes())["backend"].get("archs", []):
        pytest.skip("the build has no code for sm_90")
    functions = cuobjdump("-sass", "-arch", "sm_90", *variant.glob("*.so")).split("Function : ")[1:]
    packed = [code for code in functions if "transpose" not in code.partition("\n")[0]]
    assert (len(functions), len(packed)) == (12, 6)
    for code in packed:
        assert_moves_16_bytes_and_spills_nothing(code)
