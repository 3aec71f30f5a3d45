"""`touch` gives a mapping its pages, on kernels with and without MADV_POPULATE_WRITE."""

import mmap
import resource

import pytest

from mptj_trainer.snapshot_buffers import pages
from mptj_trainer.snapshot_buffers.buffers import SnapshotBuffers

SIZE = 40 * 2**20 + 100


@pytest.fixture(autouse=True, params=["new-kernel", "old-kernel"])
def _kernel(request, monkeypatch):
    if request.param == "old-kernel":
        monkeypatch.setattr(pages, "_MADV_POPULATE_WRITE", 9999)  # Unknown, so EINVAL.


@pytest.fixture
def buffer(request):
    return SnapshotBuffers.create(1, owner=request).manifests[0]


def faults_in_writing(mapping):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for offset in range(0, len(mapping), mmap.PAGESIZE):
        mapping[offset] = 1
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def test_new_memory_and_a_buffer_have_their_pages_before_any_write(buffer):
    assert faults_in_writing(pages.new_pages(SIZE)) < 10
    assert faults_in_writing(buffer.map(SIZE)) < 10


def test_a_private_mapping_keeps_its_bytes_once_touched(buffer):
    shared = buffer.map(SIZE)
    private = buffer.map_privately(SIZE)
    shared[:] = b"a" * SIZE
    pages.touch(private)
    shared[:] = b"b" * SIZE
    assert private[:].count(b"a") == SIZE
