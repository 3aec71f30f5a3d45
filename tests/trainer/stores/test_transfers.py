"""The requests that a checkpoint makes of S3: how many, how many at once, and in what memory."""

import errno
import gc
import math
import os
import random
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from mptj_api.spec.presets import preset_config
from mptj_trainer.output.checkpoints import checkpoint
from mptj_trainer.output.checkpoints.checkpoint import CheckpointManifest, DamagedCheckpointError
from mptj_trainer.stores import merged_reads, tensor_files
from mptj_trainer.stores.backends import s3_upload
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.tensor_files import Slice, encode_header, shard_rows
from tests.trainer import plants
from tests.trainer.harness import checkpoint_steps, column, play_round, train
from tests.trainer.resident import fresh_process, growth_during

MIB = 2**20
SMALLEST_PART = 5 * MIB


@pytest.fixture
def folder(proxy):
    return Folder.at(f"s3://runs/transfers/{random.getrandbits(64)}")


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(s3_upload, "PART_BYTES", SMALLEST_PART)


def no_tick():
    pass


def unfinished_uploads(folder, name):
    bucket, key = f"{folder.path}/{name}".split("/", 1)
    reply = folder.filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key)
    return reply.get("Uploads", [])


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("rest", [0, 7])
def test_equal_parts_go_up_eight_at_a_time(proxy, folder, rest):
    data = os.urandom(12 * SMALLEST_PART + rest)
    proxy.hold(lambda request: request.part, until=8)
    with folder.create("file") as file:
        for start in range(0, len(data), 11_000_001):
            file.write(data[start : start + 11_000_001])
        assert not folder.exists("file")
    sizes = [size for _, size in sorted((r.part, r.sent) for r in proxy.requests if r.part)]
    assert sizes == [SMALLEST_PART] * 12 + [rest] * bool(rest)
    assert proxy.most_at_once == 8
    assert zlib.crc32(folder.read("file")) == zlib.crc32(data)


@pytest.mark.parametrize("data", [b"", b"small"])
def test_a_small_file_is_one_request(proxy, folder, data):
    folder.write("file", data)
    assert [request.method for request in proxy.requests] == ["PUT"]
    assert folder.read("file") == data


@pytest.mark.usefixtures("small_parts")
def test_parts_grow_for_a_shard_that_would_need_too_many(proxy, folder, monkeypatch):
    whole_70b = 847 * 10**9
    assert math.ceil((whole_70b + MIB) / s3_upload.part_bytes(whole_70b)) <= 10_000
    monkeypatch.setattr(s3_upload, "_PLANNED_PARTS", 2)
    checkpoint.write_shard(folder, 0, {"w": torch.zeros(4 * MIB)}, no_tick)
    assert sorted(request.sent for request in proxy.requests if request.part)[1:] == [8 * MIB] * 2


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize(("parts", "refused"), [(100, 2), (3, 3)], ids=["early", "last"])
def test_a_refused_part_aborts_the_upload_and_leaves_the_old_file(proxy, folder, parts, refused):
    folder.write("file", b"old")
    proxy.refuses = lambda request: request.part == refused
    with pytest.raises(PermissionError, match="Planted refusal"):
        folder.write("file", bytes(parts * SMALLEST_PART))
    assert proxy.requests[-1].method == "DELETE"
    assert max(request.part for request in proxy.requests) < 100
    assert (folder.read("file"), unfinished_uploads(folder, "file")) == (b"old", [])


@pytest.mark.usefixtures("small_parts")
def test_an_abort_that_fails_is_told_with_the_first_error(proxy, folder):
    def write():
        with folder.create("file") as file:
            file.write(bytes(SMALLEST_PART + 1))
            raise ValueError("first")

    proxy.refuses = lambda request: request.method == "DELETE"
    with pytest.raises(ValueError, match=r"(?s)first.*could not be removed: Planted refusal"):
        write()
    assert (folder.exists("file"), len(unfinished_uploads(folder, "file"))) == (False, 1)


@pytest.mark.parametrize("status", ["400", "501"])
def test_a_store_that_refuses_to_delete_in_bulk_is_asked_file_by_file(proxy, folder, status):
    for name in ("first", "locked", "last", "other"):
        folder.write(name, b"")
    proxy.fault = lambda request: "delete" in request.query and status
    proxy.refuses = lambda request: request.method == "DELETE" and request.path.endswith("locked")
    folder.remove_with_folder(["first", "locked", "missing", "last"])
    assert folder.names() == ["locked", "other"]

    proxy.fault = lambda request: request.method in ("POST", "DELETE") and status
    with pytest.raises(OSError, match="Planted refusal"):
        folder.remove("other")


@pytest.mark.usefixtures("small_parts")
def test_a_lost_reply_to_the_last_request_of_an_upload_is_no_error(proxy, folder):
    faults, data = iter(["lose"]), os.urandom(SMALLEST_PART + 1)
    proxy.fault = lambda r: r.method == "POST" and "uploadId" in r.query and next(faults, None)
    folder.write("file", data)
    assert sum(r.method == "POST" and "uploadId" in r.query for r in proxy.requests) == 2
    assert zlib.crc32(folder.read("file")) == zlib.crc32(data)


@pytest.mark.usefixtures("small_parts")
def test_an_upload_that_another_has_aborted_is_not_taken_for_the_old_file(proxy, folder):
    def write():
        with folder.create("file") as file:
            file.write(bytes(SMALLEST_PART + 1))
            folder.discard_unfinished("file")

    folder.write("file", b"old")
    with pytest.raises(OSError, match="upload") as caught:
        write()
    assert (caught.value.errno, folder.read("file")) == (errno.EIO, b"old")


def rows_of(tensor, index, shards):
    rows = shard_rows(len(tensor), index, shards)
    return tensor[rows.start : rows.stop]


def empty_slices(model, rank, ranks):
    return {
        name: Slice(
            torch.zeros_like(rows_of(whole, rank, ranks)),
            shard_rows(len(whole), rank, ranks),
            tuple(whole.shape),
        )
        for name, whole in model.items()
    }


def save(model, folder, shards):
    checksums = [
        checkpoint.write_shard(
            folder, index, {name: rows_of(t, index, shards) for name, t in model.items()}, no_tick
        )
        for index in range(shards)
    ]
    return CheckpointManifest.model_construct(header_checksums=checksums)


@pytest.fixture
def model(monkeypatch):
    """Hundreds of tensors smaller than a read, one of many reads, and some awkward ones."""
    monkeypatch.setattr(merged_reads, "READ_BYTES", 50_001)
    return {f"small.{n}": torch.randn(12, 50) for n in range(300)} | {
        "large": torch.randn(101, 50, 50),
        "narrow": torch.randn(7, 3).bfloat16(),
        "wide": torch.arange(5),
        "one_row": torch.randn(1, 9),
    }


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_any_number_of_ranks_reads_its_rows_in_full_requests(proxy, folder, model, ranks):
    manifest = save(model, folder, shards=3)
    for rank in range(ranks):
        proxy.requests.clear()
        slices = empty_slices(model, rank, ranks)
        checkpoint.read_into(slices, folder, manifest, no_tick)
        for name, whole in model.items():
            assert torch.equal(slices[name].local, rows_of(whole, rank, ranks)), name
        gets = [request for request in proxy.requests if request.method == "GET"]
        # A file takes two requests for its header, and its last read is short.
        files, received = {get.path for get in gets}, sum(get.received for get in gets)
        assert len(gets) <= received // 50_000 + 3 * len(files)
        assert max(get.received for get in gets) <= 50_001
        assert ranks != 3 or received == folder.size(f"shard-0000{rank}.safetensors")


def test_values_are_aligned_in_memory_wherever_a_file_has_them(tmp_path, monkeypatch):
    tensors = {"odd": torch.arange(3, dtype=torch.uint8), "wide": torch.arange(5)}
    monkeypatch.setattr(tensor_files, "widest_first", lambda given: list(given.items()))
    manifest = save(tensors, folder := Folder.at(str(tmp_path)), shards=1)
    slices, misses = empty_slices(tensors, 0, 1), []
    merged_reads.read_pieces(
        checkpoint.pieces_for(slices, folder, manifest),
        lambda _, values: misses.append(values.data_ptr() % values.element_size()),
    )
    assert misses == [0, 0]
    assert all(torch.equal(slices[name].local, whole) for name, whole in tensors.items())


def test_eight_reads_are_in_flight(proxy, folder, model):
    manifest = save(model, folder, shards=1)
    proxy.requests.clear()
    proxy.hold(lambda _: len(proxy.requests) > 3, until=8)  # The size and the header come first.
    checkpoint.read_into(empty_slices(model, 0, 1), folder, manifest, no_tick)
    assert proxy.most_at_once == 8


@pytest.mark.parametrize("place", [0.2, 0.5, 0.9, 1], ids=["small", "first", "later", "last"])
def test_a_flipped_bit_is_found_in_merged_and_in_cut_tensors(tmp_path, model, place):
    folder, path = Folder.at(str(tmp_path)), tmp_path / "shard-00000.safetensors"
    manifest = save(model, folder, shards=1)
    data = bytearray(path.read_bytes())
    data[int(place * (len(data) - 1))] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamagedCheckpointError, match="fails its checksum"):
        checkpoint.read_into(empty_slices(model, 0, 2), folder, manifest, no_tick)


def test_a_shard_that_is_cut_short_is_damage_but_a_refused_read_is_not(proxy, folder, model):
    manifest, name = save(model, folder, shards=1), "shard-00000.safetensors"
    read = partial(checkpoint.read_into, empty_slices(model, 0, 1), folder, manifest, no_tick)
    folder.write(name, folder.read(name)[:-60_000])
    with pytest.raises(DamagedCheckpointError, match="cut short"):
        read()
    proxy.requests.clear()
    proxy.refuses = lambda _: len(proxy.requests) > 5
    with pytest.raises(PermissionError):
        read()


def memory_to_save_and_to_resume(uri):
    """Returns both growths, in parts. The tensor is 32 parts, as a gibibyte is by default."""
    s3_upload.PART_BYTES = merged_reads.READ_BYTES = SMALLEST_PART
    tensor_files._CHUNK_BYTES = SMALLEST_PART // 2
    gc.disable()  # As in the training loop, where a cycle would keep every part.
    values = 32 * SMALLEST_PART // 4
    folder, model = Folder.at(uri), {"large": torch.ones(values)}
    folder.write("warm", b"")
    manifests, slices = [], {"large": Slice(model["large"], range(values), (values,))}
    saving = growth_during(lambda: manifests.append(save(model, folder, shards=1)))
    resuming = growth_during(checkpoint.read_into, slices, folder, *manifests, no_tick)
    return saving / SMALLEST_PART, resuming / SMALLEST_PART


def test_a_tensor_of_many_parts_goes_up_and_down_in_bounded_memory(proxy, folder, monkeypatch):
    # malloc returns a freed part of the default size to the system, and should these too.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(MIB // 8))
    proxy.hold(lambda request: request.part, until=8)
    with fresh_process() as process:
        saving, resuming = process.apply(memory_to_save_and_to_resume, [folder.uri])
    folder.remove("shard-00000.safetensors")
    assert 8 * s3_upload.PART_BYTES < saving * s3_upload.PART_BYTES < 640 * MIB
    assert merged_reads.READ_BYTES < resuming * merged_reads.READ_BYTES < 512 * MIB


@pytest.fixture(scope="module")
def llama_70b():
    config = preset_config("70b", {})
    del config["model_type"]
    with torch.device("meta"):
        weights = LlamaForCausalLM(LlamaConfig(**config)).state_dict()
    kinds = ("weights", "exp_avg", "exp_avg_sq")
    return {f"{kind}/{name}": weight for kind in kinds for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("shards", "ranks", "gets"),
    [(32, 32, 25_312), (256, 256, 25_856), (256, 32, 25_856), (32, 24, 44_128)],
)
def test_the_requests_of_a_resume_of_70b(llama_70b, tmp_path, shards, ranks, gets):
    """The files have their true headers and sizes, and holes for tensors."""
    # Every shard is alike, as the rows divide evenly, and so is what the ranks read, in turn.
    shard = {name: rows_of(whole, 0, shards) for name, whole in llama_70b.items()}
    header = encode_header(shard, {})
    for index in range(shards):
        with Path(tmp_path, f"shard-{index:05d}.safetensors").open("wb") as file:
            file.write(header)
            file.truncate(len(header) + sum(tensor.nbytes for tensor in shard.values()))
    manifest = CheckpointManifest.model_construct(
        header_checksums=[zlib.crc32(header[8:])] * shards
    )
    alike, total = math.gcd(shards, ranks), 0
    for rank in range(ranks // alike):
        slices = empty_slices(llama_70b, rank, ranks)
        reads = merged_reads.plan_reads(
            checkpoint.pieces_for(slices, Folder.at(str(tmp_path)), manifest)
        )
        total += len(reads) + 2 * len({read.file for read in reads})
    assert total * alike == gets


def test_a_kill_between_parts_costs_only_that_save(new_spec, s3):
    changes = {"model": {"config": {"vocab_size": 32_768}}, "training": {"steps": 4}}
    whole = new_spec(**changes)
    spec = new_spec(**changes, output={"uri": "s3://runs/parts", "checkpointEverySteps": 2})
    train(whole, ranks=2)
    small = plants.set_attribute("mptj_trainer.stores.backends.s3_upload:PART_BYTES", SMALLEST_PART)
    # A shard is three parts, so this is the second checkpoint's second.
    send = "mptj_trainer.stores.backends.s3_upload:S3Upload._send"
    play_round(spec, s3, small, plants.fault_in(send, "SIGKILL", on_rank=1, after_calls=4), ranks=2)
    killed = Folder.at(spec.output.uri) / "checkpoints/step-00000004-fence-1"
    assert len(unfinished_uploads(killed, "shard-00001.safetensors")) == 1
    assert checkpoint_steps(spec) == [2]
    run = train(spec, s3, small, ranks=3)
    assert run.heard("setup")[0].resumed_from_step == 2
    assert column(spec, "loss") == pytest.approx(column(whole, "loss"), abs=1e-5)
    assert checkpoint_steps(spec) == [2, 4]
    assert unfinished_uploads(killed, "shard-00001.safetensors") == []
