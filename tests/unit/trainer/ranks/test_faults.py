import errno

import pytest

from mptj_api import uris
from mptj_api.protocol import figures
from mptj_api.protocol.down import Optimisation, Roster
from mptj_api.protocol.figures import MAX_NAMED_LOSSES, Progress, Saved, Setup, Skips, Verdicts
from mptj_api.protocol.up import (
    MAX_EARLIER_WARNINGS,
    MAX_REPORT_BYTES,
    MAX_SUSPECT_STEPS,
    Ending,
    Position,
    Report,
    SuspectStep,
)
from mptj_operator.runtime.polling import MAX_BODY_BYTES
from mptj_trainer.ranks.faults import classify, ending_for
from mptj_trainer.stores import outages


@pytest.mark.parametrize(
    ("error", "reason", "echo"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), "OutOfMemory", False),
        (MemoryError(), "OutOfMemory", False),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "GpuFault", False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "Crashed", False),
        (RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer"), "Crashed", True),
        (RuntimeError("NCCL error: remote process exited"), "Crashed", True),
        (ConnectionResetError("Connection reset by peer"), "Crashed", False),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), "StorageFull", False),
    ],
)
def test_errors_are_classified(error, reason, echo):
    assert classify(error)[::2] == (reason, echo)


def test_a_driver_that_is_too_old_is_flagged():
    texts = "CUDA driver version is insufficient", "uncorrectable ECC error encountered"
    endings = [ending_for(RuntimeError(f"CUDA error: {text}"), 1) for text in texts]
    assert [(e.reason, e.old_driver) for e in endings] == [("GpuFault", True), ("GpuFault", None)]


def test_a_full_disk_is_the_workers_own_unless_a_write_to_storage_met_it(monkeypatch):
    monkeypatch.setattr(outages._patience, "slow_seconds", 30)
    full = OSError(errno.ENOSPC, "No space left on device")
    full.add_note("Some library's note.")
    assert ending_for(full, 1).own_disk
    outer, inner = (outages.watched(uri, writing=True) for uri in ("/run", "/run/shard"))
    with pytest.raises(OSError, match="No space") as caught, outer, inner:
        raise full
    ending = ending_for(caught.value, 1)
    assert (ending.reason, ending.own_disk) == ("StorageFull", None)
    assert "(writing /run/shard)" in ending.message


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://AKIA:abc/def+g@bucket/key failed", "s3://***@bucket/key failed"),
        ("https://token@host/path", "https://***@host/path"),
        ("GET https://host/a?X-Amz-Signature=abc&b=c: 403", "GET https://host/a?*** 403"),
        ("hf://owner/name@main", "hf://owner/name@main"),
        ("s3://bucket/part-?.jsonl", "s3://bucket/part-?.jsonl"),
    ],
)
def test_credentials_in_uris_are_hidden(text, shown):
    assert uris.redact(text) == shown


@pytest.mark.parametrize("character", ["a", "語", '"'])
def test_the_largest_report_fits_a_termination_message_and_a_poll(character):
    big, real, text = 2**62, 1.2345678901234567e-100, character * 10_000
    numbers = {name: real for name in Progress.model_fields if name != "skips"}
    numbers |= dict.fromkeys(("step", "total_steps", "tokens", "gpu_memory_peak_bytes"), big)
    numbers |= {"eval_step": big, "best_step": big, "compute_tokens": big, "of_script": None}
    numbers["verdicts"] = Verdicts(**dict.fromkeys(Verdicts.model_fields, big))
    names = [
        f"{index:0{figures.MAX_LAYER_NAME_LENGTH}}" for index in range(figures.MAX_NAMED_LAYERS)
    ]
    worst = dict.fromkeys(names[: figures.MAX_WORST_LAYERS], real)
    numbers["layers"] = figures.LayerFigures(
        activations=worst, gradients=worst, underflow=worst, fp8_errors=worst, bf16_layers=names
    ).but(expert_loads=worst)
    numbers["eval_losses"] = {f"{index:032}": real for index in range(MAX_NAMED_LOSSES)}
    report = Report(
        round=big,
        step=big,
        startup_seconds=real,
        setup=Setup(
            precision="bf16",
            micro_batch_size=2**31,
            activation_checkpointing="selective",
            resumed_from_step=big,
            total_steps=big,
            recomputed_blocks=big,
            optimisations=list(Optimisation),
            all_reduce_bytes_per_second=real,
            layout=figures.Widths(data=999_999, context=999_999, expert=999_999),
            tiled_mlps=True,
            offloaded_blocks=big,
            planned_bytes=big,
            least_bytes=big,
            sent_bytes=big,
        ),
        progress=Progress(**numbers, skips=Skips(**dict.fromkeys(Skips.model_fields, big))),
        checkpoint=Saved(step=big, time=real),
        warning=text,
        ending=Ending(
            round=big,
            reason="EvictedForUsage",
            message=text,
            time=real,
            possible_culprits=list(Optimisation),
            position=Position(**dict.fromkeys(Position.model_fields, big)),
            logged=True,
            signal="SIGVTALRM",
            bad_peer_access=True,  # The longest of the flags that exclude each other.
        ),
    )
    assert None not in dict(report.setup).values()
    assert len(report.as_termination_message().encode()) <= MAX_REPORT_BYTES
    assert Report.from_termination_message(report.as_termination_message()).setup == report.setup
    told = {"earlier_warnings": [report.warning] * MAX_EARLIER_WARNINGS}
    suspect = SuspectStep(step=big, verdict="v" * 32, message=text, worker=9999)
    told["suspect_steps"] = [suspect] * MAX_SUSPECT_STEPS
    served = report.but(**told, snapshot_trouble=report.warning)
    assert len(served.to_json().encode()) <= MAX_BODY_BYTES
    completed = report.but(warning=None, ending=Ending(round=big, reason="Completed", time=real))
    last = Report.model_validate_json(completed.as_termination_message())
    assert last == completed.but(progress=completed.progress.but(layers=None, compute_tokens=None))


@pytest.mark.parametrize(
    "losses", [{"a\nb": 1}, {"a" * 33: 1}, dict.fromkeys(map(str, range(MAX_NAMED_LOSSES + 1)), 1)]
)
def test_named_losses_are_bounded(losses):
    with pytest.raises(ValueError, match="eval_losses"):
        Progress(step=1, total_steps=1, eval_losses=losses)


def test_fields_of_a_later_release_are_ignored():
    later = '{"version": 2, "round": 1, "size": 1, "rank": 0, "leadAddress": "::1", "leadPort": 1'
    assert Roster.model_validate_json(later + ', "weather": "fine"}').lead_address == "::1"
