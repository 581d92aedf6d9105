"""The search over settings, against simulated machines."""

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from whyhang.doctor import advice, machine, meeting, search
from whyhang.doctor.records import Machine, Result, Trial

BOX = Machine("box", "2.5.1", "2.21.5", ("0", "1", "2", "3"), shm=2**34, interfaces=("lo", "eth0"))
WITH_INFINIBAND = replace(BOX, infiniband={"mlx5_0:1": "ACTIVE"}, route="eth0")
PAIR = [WITH_INFINIBAND, replace(WITH_INFINIBAND, host="other")]


def examine(machines, works, backend="nccl"):
    """`works` is given a trial's settings and GPUs. Returns the findings and the trials."""
    results = {}
    while isinstance(trial := search.search(machines, results), Trial):
        gpus = range(len(machines[0].gpus)) if trial.gpus is None else trial.gpus
        passes = trial.backend != backend or works(dict(trial.settings), set(gpus))
        assert trial not in results
        results[trial] = Result("", 8e9) if passes else Result("hung for 30 s")
    return advice.findings(machines, results, trial), list(results)


def needs(*names):
    return lambda settings, gpus: settings.keys() >= set(names)


ROWS = {
    "P2P advertised but broken": (
        [replace(BOX, iommu_translates=True)], needs("NCCL_P2P_DISABLE"), "NCCL_P2P_DISABLE=1", "ACS", 3,
    ),
    "P2P broken over PCIe alone": (
        [replace(BOX, has_nvlink=True)], lambda s, _: any(n.startswith("NCCL_P2P") for n in s),
        "NCCL_P2P_LEVEL=NVL", "iommu=pt", 4,
    ),
    "InfiniBand chosen but unusable": (
        [replace(each, memlock=65536) for each in PAIR], needs("NCCL_IB_DISABLE"),
        "NCCL_IB_DISABLE=1", "ulimit -l", 3,
    ),
    "wrong interface": (PAIR, needs("NCCL_SOCKET_IFNAME"), "NCCL_SOCKET_IFNAME==eth0", "nccl.conf", 3),
    "small /dev/shm": (
        [replace(BOX, shm=2**26)], needs("NCCL_SHM_DISABLE"), "NCCL_SHM_DISABLE=1", "--shm-size", 3,
    ),
    "two faults at once": (
        PAIR, needs("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE"),
        "NCCL_P2P_DISABLE=1 NCCL_IB_DISABLE=1", "InfiniBand", 14,
    ),
    "a container without NUMA, where the dearer setting would do too": (
        [BOX], lambda s, _: {"NCCL_CUMEM_HOST_ENABLE", "NCCL_SHM_DISABLE"} & s.keys(),
        "NCCL_CUMEM_HOST_ENABLE=0", "SYS_NICE", 13,
    ),
    "NVSwitch": ([BOX], needs("NCCL_NVLS_ENABLE"), "NCCL_NVLS_ENABLE=0", "Fabric Manager", 13),
    "GPUDirect": (PAIR, needs("NCCL_NET_GDR_LEVEL"), "NCCL_NET_GDR_LEVEL=LOC", "peermem", 14),
    "a plugin, where another setting breaks NCCL too": (
        PAIR, lambda s, _: "NCCL_NET_PLUGIN" in s and "NCCL_IB_DISABLE" not in s,
        "NCCL_NET_PLUGIN=none", "libnccl-net", 8,
    ),
    "bad GPU": (
        [replace(BOX, gpus=("4", "5", "6", "7"))], lambda _, gpus: 1 not in gpus,
        "CUDA_VISIBLE_DEVICES=4,6,7", "nvidia-smi -q", 11,
    ),
}  # fmt: skip


@pytest.mark.parametrize("row", ROWS)
def test_each_fault_gets_its_smallest_setting_and_its_lasting_cure(row):
    machines, works, line, cure, most_trials = ROWS[row]
    (finding,), trials = examine(machines, works)
    assert f"\n    export {line}\n" in finding.fix
    assert cure in finding.fix
    assert len(trials) <= most_trials


def test_a_healthy_machine_takes_two_trials_and_one_without_a_gpu_one():
    assert examine([BOX], needs()) == ((), [Trial("gloo"), Trial("nccl")])
    assert examine([replace(BOX, gpus=())], needs()) == ((), [Trial("gloo")])


@pytest.mark.parametrize(
    ("gpus", "works", "severities"),
    [
        (BOX.gpus, lambda _, gpus: 2 not in gpus, ["error", "warning"]),
        (BOX.gpus, needs("nothing"), ["error"]),
        ((), needs(), ["error"]),
        (("0", "1"), needs(), ["warning"]),
    ],
    ids=["the others work", "none works", "CUDA does not start", "the job does not use it"],
)
def test_a_lost_gpu_is_reported_and_no_setting_is_tried(gpus, works, severities):
    found, trials = examine([replace(BOX, gpus=gpus, lost_gpus={2: "GPU is lost"})], works)
    assert [finding.severity for finding in found] == severities
    assert found[-1].summary == "the driver of box has lost GPU 2"
    assert not any(trial.settings for trial in trials)


def test_the_other_gpus_are_still_described_when_one_is_lost(monkeypatch):
    def handle(number):
        if number in (1, 2):
            raise pynvml.NVMLError(
                [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION][number - 1]
            )

    driver = {
        "Init": list, "Shutdown": list, "DeviceGetCount": lambda: 4, "DeviceGetHandleByIndex": handle,
        "DeviceGetName": lambda _: "H100", "DeviceGetNvLinkState": lambda *_: 1, "SystemGetDriverVersion": lambda: "580",
    }  # fmt: skip
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    read = machine.read(BOX, "127.0.0.1")
    assert (list(read.lost_gpus), read.models, read.driver) == ([1], ("H100",), "580")


def test_a_firewall_between_the_nodes_leaves_no_setting_to_advise():
    (finding,), _ = examine(PAIR, needs("nothing"))
    assert "export" not in finding.fix
    assert "open all ports" in finding.fix


def test_versions_that_differ_are_a_warning_even_if_all_passes():
    (finding,), _ = examine([BOX, replace(BOX, host="old", nccl="2.18.1")], needs())
    assert finding.severity == "warning"
    assert "2.21.5 on box and 2.18.1 on old" in finding.summary


def test_an_interface_that_does_not_exist_is_the_launchs_fault_and_each_node_gets_its_own():
    first = replace(BOX, route="eth0", settings={"GLOO_SOCKET_IFNAME": "ib9"})
    second = replace(first, host="other", route="ens 5")
    (finding,), _ = examine([first, second], lambda settings, _: settings, backend="gloo")
    assert (finding.blame, "no such interface" in finding.evidence.why) == ("launch", True)
    assert "export GLOO_SOCKET_IFNAME='ens 5'  # on other" in finding.fix


def test_a_setting_that_is_in_force_is_not_tried_again():
    _, trials = examine([replace(BOX, settings={"NCCL_P2P_DISABLE": "1"})], needs("nothing"))
    assert not any(search.NO_P2P in trial.settings for trial in trials)


@given(st.integers(2, 8), st.data())
def test_any_one_bad_gpu_is_left_out_and_no_other(count, data):
    bad = data.draw(st.integers(0, count - 1))
    box = replace(BOX, gpus=tuple(map(str, range(count))))
    (finding,), _ = examine([box], lambda _, gpus: bad not in gpus)
    assert finding.summary.endswith(f"without GPU {bad}")


@pytest.mark.parametrize(
    ("listed", "first"),
    [("gpu[03-05,9],cpu1", "gpu03"), ("a,b", "a"), ("r[1-2]n[07,9]-ib", "r1n07-ib")],
)
def test_the_master_under_srun_is_the_first_host_of_the_step(monkeypatch, listed, first):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_STEP_NODELIST", listed)
    assert meeting.under_slurm().address == first
