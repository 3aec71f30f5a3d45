import pytest

from mptj_api.sizing.hardware import CATALOGUE, Gpu, identify

DRIVER_NAMES = {
    "NVIDIA A100-SXM4-40GB": "a100-40gb",
    "A100-SXM4-40GB": "a100-40gb",
    "NVIDIA A100-PCIE-40GB": "a100-40gb",
    "NVIDIA A100-SXM4-80GB": "a100-80gb",
    "NVIDIA A100 80GB PCIe": "a100-80gb",
    "NVIDIA B200": "b200",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H100 NVL": "h100-nvl",
    "NVIDIA H100 PCIe": "h100-pcie",
    "NVIDIA H200": "h200",
    "NVIDIA L40S": "l40s",
    "AMD Instinct MI300X": "mi300x",
    "AMD Instinct MI300X VF": "mi300x",
}


def test_real_names_find_every_entry():
    assert {name: identify(name).name for name in DRIVER_NAMES} == DRIVER_NAMES
    assert set(DRIVER_NAMES.values()) == set(CATALOGUE)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name} MIG 3g.40gb" for name in DRIVER_NAMES if name.startswith("NVIDIA")),
        "NVIDIA A100-SXM-64GB",
        "NVIDIA A800-SXM4-80GB",
        "NVIDIA RTX A1000",
        "NVIDIA GB200",
        "NVIDIA GH200 480GB",
        "NVIDIA H200 NVL",
        "NVIDIA H20",
        "NVIDIA L40",
        "AMD Instinct MI300A",
    ],
)
def test_slices_and_lookalikes_get_no_entry(name):
    assert identify(name) is None


def test_own_entries_win_where_they_match():
    capped = Gpu(name="capped", memory_gib=80, bf16_tflops=700, device_pattern="H100 80GB")
    own = [Gpu(name="no-pattern", memory_gib=1), capped]
    assert identify("NVIDIA H100 80GB HBM3", own) is capped
    assert identify("NVIDIA L40S", own) is CATALOGUE["l40s"]


@pytest.mark.parametrize(
    ("name", "mib"),
    [("a100-40gb", 40960), ("b200", 183359), ("h100", 81559), ("h200", 143771), ("l40s", 46068)],
)
def test_memory_is_what_the_driver_reports(name, mib):
    assert CATALOGUE[name].memory_bytes == pytest.approx(mib * 2**20, rel=0.01)
