"""Remembers which of CI's steps have passed, by a hash of all that each depends on. docs/ci.md gives the rules.

`plan` decides which steps to skip, and writes their names into WORK/skipped. `record` notes that steps have passed.
Run both from the repository's root.
"""

import argparse
import hashlib
import json
import os
import subprocess
import time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

# Patterns of paths, in which `*` matches slashes too. A file that is in no kernel and matches none of the first
# three counts for every step, so a new file can only make more steps run.
PAGES = ("README.md", "CHANGELOG.md", "docs/*")
COMMON = ("common/*",)
TOOL_TESTS = ("scripts/tests/*",)
# The root flake reads these files of every kernel, and the loopback Hub serves every release.
RELEASE_FILES = ("*/build.toml", "*/flake.*", "scripts/tests/loopback_hub.py")

# The tool's slow tests, by the start of their pytest ids, with the files that they read beside the tool and its tests.
# Any test that is not listed here always runs.
REPOSITORY = "test_repository.py::test_"
SLOW_TOOL_TESTS = {
    "test_ci.py": (),
    "test_native.py": (),
    "test_publish.py": (),
    "test_lab_scripts.py": ("kernel-lab/*", "overhead-mre/*"),
    "test_sharding.py::test_the_example_runs_under_torchrun[hydra-": ("hydra/*",),
    "test_sharding.py::test_the_example_runs_under_torchrun[natten-": ("natten/*",),
    REPOSITORY + "the_examples_of_the_shared_pages_run": ("natten/*", "kernel-lab/*", *PAGES),
    REPOSITORY + "hydras_bench_script_prints_its_line": ("hydra/*",),
    REPOSITORY + "hydras_shape_sweep_checks_and_times_its_cases": ("hydra/*",),
    REPOSITORY + "hydras_mixes_are_judged_and_timed_beside_their_parts": ("hydra/*",),
    REPOSITORY + "nattens_bench_script_prints_its_table": ("natten/*",),
    REPOSITORY + "the_fp8_bench_script_prints_its_csv": ("blockwise-fp8-producers/*",),
    REPOSITORY + "the_fp8_option_sweep_judges_every_case_with_its_options": ("blockwise-fp8-producers/*",),
    REPOSITORY + "a_kernel_copied_out_alone_passes_its_tests[hydra]": ("hydra/*",),
    REPOSITORY + "a_kernel_copied_out_alone_passes_its_tests[overhead-mre]": ("overhead-mre/*",),
}
# This one has a case for each kernel, which reads that kernel alone.
FRESH_CHECKOUT_TEST = REPOSITORY + "a_fresh_checkout_benchmarks_and_runs_its_examples"

# Variables whose names start like this can change what a step does.
VARIABLES = (
    *("PYTEST_", "PYTHONOPTIMIZE", "PYTHONWARNINGS", "HYPOTHESIS_"),
    *("TORCH", "TRITON_", "CUDA_", "CXX", "FLASH_ATTENTION_", "HYDRA_", "NATTEN_"),
    *("HUB_KERNELS_", "KERNEL_VARIANT", "LOCAL_KERNELS", "CALLERS"),
)
# The packages that `.ci/setup` does not pin, and whose new releases are worth a run of the release steps.
NEWEST_PACKAGES = ("torch", "triton", "transformers", "kernels", "huggingface_hub", "numpy")


class Step(NamedTuple):
    reads: tuple[str, ...]  # patterns of the files that it depends on, beside those that count for every step
    uses_newest: bool = False


class Fingerprint(NamedTuple):
    digest: str
    last_edit: int  # This shows an edit that was undone again while the step ran.


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def matches(path: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)


def define_steps(kernels: list[str]) -> dict[str, Step]:
    """Return every step that can be skipped, by the name that `.ci/run` knows it by."""
    every_kernel = tuple(f"{kernel}/*" for kernel in kernels)
    steps = {}
    for kernel in kernels:
        steps[f"check {kernel}"] = Step((f"{kernel}/*", *COMMON))
        steps[f"test {kernel}"] = Step((f"{kernel}/*",))
        steps[f"release {kernel}"] = Step((f"{kernel}/*", *RELEASE_FILES), uses_newest=True)
        steps[f"tool scripts/tests/{FRESH_CHECKOUT_TEST}[{kernel}]"] = Step((*TOOL_TESTS, f"{kernel}/*"))
    steps["release packaging"] = Step((*every_kernel, *RELEASE_FILES, "README.md"), uses_newest=True)
    # The smallest kernel's tests are never skipped, so that every run tries the README's test command.
    steps.pop("test overhead-mre", None)
    for test, reads in SLOW_TOOL_TESTS.items():
        steps[f"tool scripts/tests/{test}"] = Step((*TOOL_TESTS, *reads))
    return steps


def describe_files() -> dict[str, str]:
    """Return the mode and the hash of each file that git tracks or would, as it is on the disk now."""
    listed = output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    paths = [Path(name) for name in sorted(listed) if Path(name).is_file()]
    return {str(path): f"{path.stat().st_mode & 0o100} {sha256(path.read_bytes())}" for path in paths}


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def installed(cache: Path, *patterns: str) -> list[str]:
    """Return the folders that match in CI's cache. Their names hold the versions of packages."""
    return sorted(str(path.relative_to(cache)) for pattern in patterns for path in cache.glob(pattern))


def fingerprints(cache: Path) -> dict[str, Fingerprint]:
    """Return the fingerprint of each step's inputs as they are now."""
    kernels = sorted(config.parent.name for config in Path().glob("*/build.toml"))
    claimed = (*(f"{kernel}/*" for kernel in kernels), *PAGES, *COMMON, *TOOL_TESTS)
    files = describe_files()
    machine = [
        output("c++", "--version"),
        installed(cache, "*/conda-meta/*.json", "environments/locked/lib/*/site-packages/*.dist-info"),
        sorted(item for item in os.environ.items() if item[0].startswith(VARIABLES)),
    ]
    folders = ("newest/lib/*/site-packages", "transformers", "shell-triton")
    newest = installed(
        cache, *(f"environments/{folder}/{name}-*.dist-info" for folder in folders for name in NEWEST_PACKAGES)
    )
    shared = {path for path in files if not matches(path, claimed)}
    found = {}
    for name, step in define_steps(kernels).items():
        inputs = {path: files[path] for path in files if path in shared or matches(path, step.reads)}
        everything = [name, inputs, machine, newest if step.uses_newest else []]
        last_edit = max(Path(path).stat().st_mtime_ns for path in inputs)
        found[name] = Fingerprint(sha256(json.dumps(everything).encode()), last_edit)
    return found


def why_not_record() -> str | None:
    if any(os.environ.get(name) for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS")):
        return "PYTEST_ADDOPTS or PYTEST_PLUGINS is set, and may leave tests out"
    # One test installs the tool from the last commit, so a pass holds for the files only if they are that commit's.
    if output("git", "status", "--porcelain", "--untracked-files=all"):
        return "the tree has uncommitted changes or untracked files"
    return None


def plan(cache: Path, work: Path) -> None:
    """Say which steps run and which are skipped, and leave in `work` what `.ci/run` and `record` need."""
    forced = os.environ.get("CI_FULL", "") not in ("", "0")
    skipped = []
    due = {}
    for name, fingerprint in fingerprints(cache).items():
        note = cache / "passes" / fingerprint.digest
        if forced:
            note.unlink(missing_ok=True)  # If the step fails now, its old pass must not hide that from the next run.
        if note.is_file():
            print(f"skip  {name}: the same inputs passed {note.read_text()}")
            skipped.append(name)
        else:
            print(f"run   {name}: {'CI_FULL is set' if forced else 'these inputs have not passed here'}")
            due[name] = fingerprint
    if reason := why_not_record():
        print(f"No pass will be recorded: {reason}.")
        due = {}
    (work / "skipped").write_text("".join(f"{name}\n" for name in skipped))
    (work / "due.json").write_text(json.dumps(due))


def record(cache: Path, work: Path, pattern: str) -> None:
    """Note a pass for each step that was due and matches the pattern, unless its inputs changed since the plan."""
    due = json.loads((work / "due.json").read_text())
    now = fingerprints(cache)
    commit = output("git", "rev-parse", "--short", "HEAD").strip()
    (cache / "passes").mkdir(parents=True, exist_ok=True)
    for name in (name for name in due if fnmatchcase(name, pattern)):
        planned = Fingerprint(*due[name])
        if now.get(name) == planned:
            (cache / "passes" / planned.digest).write_text(f"at {commit}, on {time.strftime('%Y-%m-%d %H:%M')}")
        else:
            print(f"The pass of {name} is not recorded: its inputs changed while CI ran.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", metavar="CACHE", type=Path, help="the folder that `.ci/setup` installs into")
    parser.add_argument("work", metavar="WORK", type=Path, help="a folder that lasts for one run")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("plan")
    commands.add_parser("record").add_argument("steps", metavar="STEPS", help="a step's name, or a pattern with *")
    arguments = parser.parse_args()
    if arguments.command == "plan":
        plan(arguments.cache, arguments.work)
    else:
        record(arguments.cache, arguments.work, arguments.steps)


if __name__ == "__main__":
    main()
