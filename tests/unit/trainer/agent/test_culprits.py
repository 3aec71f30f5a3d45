"""From a rank's error to the optimisations that the agent names."""

import signal

import pytest

from mptj_api.protocol.down import Optimisation, Remedies, Roster
from mptj_api.protocol.figures import Setup
from mptj_api.protocol.up import Ending
from mptj_api.reasons import Reason
from mptj_trainer.agent.judging.culprits import explain_for_trainer
from mptj_trainer.agent.judging.evidence import Evidence
from mptj_trainer.agent.judging.watchdog import Watchdog
from mptj_trainer.ranks.channel import RankEvent
from mptj_trainer.ranks.faults import (
    DivergedError,
    GradientsDivergedError,
    RankDiedError,
    ending_for,
)
from tests.unit.operator.world import make_job

ALL = [
    "cudnnAttention",
    "flexAttention",
    "fp8Experts",
    "fp8AllGather",
    "compile",
    "expandableSegments",
]
GENERATED = "/lib/torch/_inductor/output_code.py"
SEGFAULT = ending_for(RankDiedError.with_exit_code(1, -signal.SIGSEGV), 1)
BAD_GRADIENTS = ending_for(GradientsDivergedError("The gradients were not finite."), 1)
STALL = Ending(round=1, reason=Reason.STALLED, time=0, echo=True)


def raised(text, in_file="/lib/torch/nn/functional.py"):
    try:
        exec(compile("raise RuntimeError(text)", in_file, "exec"), {"text": text})
    except RuntimeError as error:
        return ending_for(error, 1)


def named(ending, in_use=ALL, warming_up=True, without=(), doing="training"):
    spec = make_job().spec
    remedies = Remedies(without=list(without))
    roster = Roster(round=1, size=1, rank=0, lead_address="", lead_port=1, remedies=remedies)
    setup = Setup(
        precision="fp8",
        micro_batch_size=1,
        activation_checkpointing="none",
        resumed_from_step=0,
        total_steps=1,
        optimisations=in_use or [],
    )
    evidence = Evidence(spec, "cuda", roster, Watchdog(spec.recovery, None))
    evidence.hear(RankEvent(rank=0, setup=None if in_use is None else setup, warming_up=warming_up))
    evidence.hear(RankEvent(rank=0, activity=doing))
    ending = explain_for_trainer(ending, evidence)
    return ending.failed_optimisation or ending.possible_culprits


@pytest.mark.parametrize(
    ("text", "in_file", "name"),
    [
        ("cuDNN Frontend error: No valid execution plans built.", GENERATED, "cudnnAttention"),
        ("No valid triton configs", "/lib/torch/_inductor/kernel/flex/common.py", "flexAttention"),
        ("size mismatch", "/lib/torchao/float8/fsdp_utils.py", "fp8AllGather"),
        ("cutlass cannot run", "/lib/mptj_trainer/model/fp8/grouped.py", "fp8Experts"),
        ("LoweringException: target: aten._scaled_grouped_mm.default", GENERATED, "fp8Experts"),
        ("CUDA driver error: operation not supported", GENERATED, "expandableSegments"),
        ("CUDA driver error: invalid argument", "/lib/torch/_inductor/runtime/x.py", "compile"),
        ("Failed to find C compiler.", "/lib/triton/runtime/build.py", "compile"),
        ("Cannot re-initialize CUDA in forked subprocess.", "/lib/torch/cuda/x.py", "warmFork"),
    ],
)
def test_an_error_names_its_optimisation_at_any_step(text, in_file, name):
    assert named(raised(text, in_file), warming_up=False) == Optimisation(name)


@pytest.mark.parametrize(
    ("ending", "circumstances", "culprits"),
    [
        (raised("CUDA error: an illegal memory access was encountered", GENERATED), {}, ALL),
        (raised("CUDA error: uncorrectable ECC error encountered", GENERATED), {}, []),
        (raised("CUDA out of memory.", GENERATED), {}, []),
        (raised("NCCL communicator was aborted on rank 1.", GENERATED), {}, []),
        (raised("cuDNN error"), {"in_use": ["compile"]}, ["compile"]),
        (raised("The bucket is gone."), {"in_use": None}, []),
        (SEGFAULT, {}, [*ALL, "warmFork"]),
        (SEGFAULT, {"warming_up": False}, ALL),
        (raised("CUDA error: an illegal memory access"), {"warming_up": False}, ALL),
        (raised("The bucket is gone."), {"warming_up": False}, []),
        (STALL, {"warming_up": False, "doing": "saving"}, []),
        (STALL, {"in_use": None, "doing": "downloading"}, ["warmFork"]),
        (SEGFAULT, {"in_use": None, "without": ["cudnnAttention"]}, [ALL[-1], "warmFork"]),
        (ending_for(RankDiedError.with_exit_code(1, -signal.SIGKILL), 1), {}, []),
        (STALL, {"in_use": []}, ["warmFork"]),
        (BAD_GRADIENTS, {}, ["fp8Experts", "cudnnAttention", "compile"]),
        (BAD_GRADIENTS, {"in_use": ["compile", "flexAttention"]}, ["compile"]),
        (ending_for(DivergedError("The loss was not finite."), 1), {}, []),
    ],
)
def test_a_failure_that_names_none_has_possible_culprits_where_they_were_at_work(
    ending, circumstances, culprits
):
    assert named(ending, **circumstances) == culprits
