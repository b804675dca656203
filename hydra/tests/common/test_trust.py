# Generated from common/tests/test_trust.py by `scripts/run sync`. Edit that file, not this one.
"""Which kernels an untested Triton gets. The families here are plain functions, so no GPU is needed."""

from unittest.mock import Mock

import pytest
import torch

from .loading import internal

pytest.importorskip("triton")


@pytest.fixture
def prefer(kernel, monkeypatch):
    """Takes a sample, and returns a run that tells which family it took."""
    trust, accepted = internal(kernel, "_common.trust"), internal(kernel, "_common.families").Accepted
    for name, value in {"TESTED": False, "_verdict": None, "_passed": set()}.items():
        monkeypatch.setattr(trust, name, value)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    families = accepted("Hopper", (), lambda: "Hopper"), accepted("portable", (), lambda: "portable")
    return lambda sample: trust.prefer("a test", *families, sample, torch.device("cpu"))


def sample_with(result):
    return Mock(return_value=[(torch.ones(4), torch.ones(4)), (torch.full((4,), result), torch.ones(4))])


def test_each_sample_runs_once_for_its_own_kernels(prefer):
    first, second = sample_with(1.0), sample_with(1.001)
    assert [prefer(first)(), prefer(first)()] == ["Hopper"] * 2
    assert (first.call_count, second.call_count) == (1, 0)
    assert [prefer(second)(), prefer(second)(), prefer(first)()] == ["Hopper"] * 3
    assert (first.call_count, second.call_count) == (1, 1)


@pytest.mark.parametrize("result", [1.1, torch.nan])
def test_a_sample_that_passed_does_not_vouch_for_wrong_kernels(prefer, result):
    right, wrong = prefer(sample_with(1.0)), prefer(sample_with(result))
    assert right() == "Hopper"
    with pytest.warns(RuntimeWarning, match="cannot use its Hopper kernels") as caught:
        assert [wrong(), wrong(), right()] == ["portable"] * 3
    assert len(caught) == 1


def test_a_capture_takes_only_kernels_that_have_passed(prefer, monkeypatch):
    old, new = prefer(sample_with(1.0)), prefer(sample_with(1.0))
    old()
    with monkeypatch.context() as capturing:
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert (old(), new()) == ("Hopper", "portable")
    assert new() == "Hopper"


def test_a_sample_that_finds_no_memory_is_tried_again(prefer):
    sample = sample_with(1.0)
    sample.side_effect = [torch.OutOfMemoryError, sample.return_value]
    run = prefer(sample)
    assert [run(), run()] == ["portable", "Hopper"]
