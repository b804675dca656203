"""The files that `bench` reads and writes. A bad one is refused before the run, and no measured row is lost."""

import json
import os
import re
import resource
import shutil
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from hub_kernels import cli
from hub_kernels.bench import measure, report
from hub_kernels.bench.results import MAX_KIB, read_results
from hub_kernels.errors import ToolError

STORED = Path(__file__).parent / "data" / "results-v1.json"


@pytest.fixture
def meanwhile(monkeypatch, tmp_path):
    """Has a function called with each workload's name, before that is measured."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def meanwhile(action):
        def interrupted(meter, workload, measure=measure.Meter.measure):
            action(workload.name)
            return measure(meter, workload)

        monkeypatch.setattr(measure.Meter, "measure", interrupted)

    return meanwhile


def refusal(result, toy):
    assert result.status == 1 and not (toy / "build").exists()
    (line,) = result.err.splitlines()
    assert line.isprintable() and len(line) < 300
    return line


def rescued(messages):
    return read_results(Path(re.search("The results are kept in (.*)", messages)[1]))


def test_compare_matches_rows(tool, toy):
    tool("bench", "--json", "old.json")
    old = read_results(Path("old.json"))
    Path("old.json").write_text(replace(old, card="Abacus", rows=[replace(old.rows[0], us=1e12)]).to_json())
    result = tool("bench", "--suite", "full", "--compare", "old.json")
    small, large = (line.split() for line in result.out.splitlines() if line.startswith(" toy-op"))
    assert (small[-1], large[-1]) == ("-100.0%", "-")
    assert "another card: Abacus" in result.out
    assert "Nothing was compared" not in result.out


def test_compare_reads_a_pipe_and_says_if_no_row_is_in_common(tool, toy):
    os.mkfifo("old.json")
    threading.Thread(target=Path("old.json").write_bytes, args=[STORED.read_bytes()], daemon=True).start()
    result = tool("bench", "--compare", "old.json")
    assert result.status == 0 and "the old results have no row in common" in result.out


def test_the_limit_of_old_results(tool, toy):
    Path("old.json").write_bytes(STORED.read_bytes().ljust(MAX_KIB * 1024))
    assert read_results(Path("old.json")) == read_results(STORED)
    Path("old.json").write_bytes(STORED.read_bytes().ljust(MAX_KIB * 1024 + 1))
    for path in "old.json", "/dev/zero":
        assert refusal(tool("bench", "--compare", path), toy).endswith("larger than the limit of 4,096 KiB")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_results_open_whole(tmp_path, encoding):
    (tmp_path / "old.json").write_text(STORED.read_text(), encoding=encoding, newline="\r\n")
    assert json.loads(read_results(tmp_path / "old.json").to_json()) == json.loads(STORED.read_text())


def test_whole_numbers_may_have_a_point(tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(json.loads(STORED.read_text(), parse_int=float)))
    assert read_results(tmp_path / "old.json").to_json() == read_results(STORED).to_json()


def test_any_name_of_a_card_opens_and_is_printed_harmlessly(tmp_path, capsys):
    stored, card = read_results(STORED), "Zoë's\xa0H100\t\ud800\x1b[2J"
    (tmp_path / "old.json").write_text(replace(stored, card=card).to_json())
    old = read_results(tmp_path / "old.json")
    report.print_table(stored, old)
    assert old.card == card
    assert r"another card: Zoë's\xa0H100\t\ud800\x1b[2J." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:100], "cannot read benchmark results"),
        (lambda text: "[]", "no format_version"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "format version 99"),
        (lambda text: text.replace('"us": ', '"us": -', 1), "rows[0].us is not a valid float"),
        (lambda text: text.replace('"card"', '"cart"'), "results.card is missing"),
        (lambda text: "[" * 100_000 + "]" * 100_000, "nested too deeply"),
        (lambda text: re.sub(r'"us": [\d.]+', f'"us": {"9" * 400}', text), "rows[0].us is not a valid float"),
        (lambda text: re.sub(r'"us": [\d.]+', f'"us": {"9" * 5000}', text), "5000 digits"),
        (lambda text: re.sub(r'"us": [\d.]+', '"us": NaN', text), "rows[0].us is not a valid float"),
        (lambda text: text.replace('"format_version": 1', f'"format_version": {"9" * 400}'), "format version 99"),
        (lambda text: text.replace('"format_version": 1', '"format_version": "1"'), "is not a valid int: '1'"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 1.5'), "is not a valid int: 1.5"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 0'), "format version 0"),
        (lambda text: text.replace('"versions": {', '"versions": {"a\\nb": 1,'), "is not a valid str"),
    ],
)
def test_bad_old_results_stop_the_run(tool, toy, spoil, message):
    Path("old.json").write_text(spoil(STORED.read_text()))
    line = refusal(tool("bench", "--compare", "old.json"), toy)
    assert line.startswith("error: --compare: ") and message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--json old.json --compare ./old.json", "--json old.json would overwrite"),
        ("--json old.json --plot plot.txt", "--plot plot.txt must end in"),
        ("--json a.png --plot a.png", "--plot a.png would overwrite"),
        ("--json missing/out.json", "--json missing/out.json"),
        ("--json .", "--json . is not a regular file"),
        ("--json old.json --artifact .", "--artifact needs --backend installed"),
        ("--json old.json --backend installed --artifact missing", "artifact missing is not a directory"),
        ("--json old.json --backend installed --artifact .", "cannot load toy-op from ."),
    ],
)
def test_bad_arguments_overwrite_nothing(tool, toy, arguments, message):
    shutil.copy(STORED, "old.json")
    result = tool("bench", *arguments.split())
    assert result.status == 1
    assert message in result.err
    assert Path("old.json").read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize("flag", ["--json", "--plot"])
@pytest.mark.parametrize("path", ["/proc/out.png", "file/out.png", "loop.png", f"{'x' * 300}.png"])
def test_a_file_that_cannot_be_made_stops_the_run_before_it_starts(tool, toy, flag, path):
    Path("file").touch()
    Path("loop.png").symlink_to("loop.png")
    result = tool("bench", flag, path)
    assert result.status == 1 and not (toy / "build").exists()
    assert re.fullmatch(f"error: {flag} {path} cannot be written: .*\n", result.err)


def test_the_longest_name_is_written_and_nothing_else(tool, toy):
    Path("out").mkdir()
    assert tool("bench", "--json", f"out/{'x' * 255}").status == 0
    assert [len(read_results(file).rows) for file in Path("out").iterdir()] == [1]


def test_a_folder_that_vanishes_loses_no_row(tool, toy, meanwhile):
    Path("out").mkdir()
    meanwhile(lambda name: Path("out").rmdir())
    result = tool("bench", "--json", "out/a.json")
    assert result.status == 1 and "error: --json out/a.json cannot be written" in result.err
    (row,) = rescued(result.err).rows
    assert f"{row.us:,.1f}" in result.out


def test_a_full_disk_loses_neither_the_rows_nor_the_earlier_file(toy, meanwhile, capsys):
    shutil.copy(STORED, "a.json")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    meanwhile(lambda name: resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1])))
    try:
        with pytest.raises(ToolError, match=r"^--json a\.json cannot be written"):
            cli.bench(json=Path("a.json"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert json.loads(capsys.readouterr().err)["rows"][0]["us"] > 0
    assert Path("a.json").read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize("ending", [MemoryError, KeyboardInterrupt])
def test_a_run_that_ends_early_keeps_its_rows_and_the_earlier_file(toy, meanwhile, capsys, ending):
    def end(name):
        if name == "large":
            raise ending

    shutil.copy(STORED, "a.json")
    meanwhile(end)
    with pytest.raises(ending):
        cli.bench(suite=cli.Suite.FULL, json=Path("a.json"))
    printed = capsys.readouterr()
    (row,) = rescued(printed.err).rows
    assert f"{row.us:,.1f}" in printed.out
    assert Path("a.json").read_bytes() == STORED.read_bytes()
