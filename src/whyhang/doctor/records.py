"""What `doctor` knows: each machine's facts, and each trial's result."""

from msgspec import Struct

ROUTE = "<route>"  # stands for each machine's own interface toward the master
Settings = tuple[tuple[str, str], ...]


class Machine(Struct, frozen=True):
    host: str
    torch: str = ""
    nccl: str = ""  # empty if this torch has none
    gpus: tuple[str, ...] = ()  # those that torch can use, as CUDA_VISIBLE_DEVICES names them
    models: tuple[str, ...] = ()
    lost_gpus: dict[int, str] = {}  # by the driver's number, what it says of each
    cuda_failure: str = ""  # why torch cannot even count them
    driver: str = ""
    has_nvlink: bool = False
    route: str = "lo"
    interfaces: tuple[str, ...] = ()
    settings: dict[str, str] = {}  # of NCCL and gloo, from the environment and nccl.conf
    infiniband: dict[str, str] = {}  # each port's state
    memlock: int | None = None  # bytes, unless it is unlimited
    shm: int = 0  # free bytes
    iommu_translates: bool = False


class Trial(Struct, frozen=True):
    backend: str
    settings: Settings = ()
    gpus: tuple[int, ...] | None = None  # indices into one machine's; None for all on every machine


class Result(Struct, frozen=True):
    failure: str = ""  # empty if every rank got the right sums in time
    bandwidth: float = 0.0  # bytes a second, as the bus bandwidth of nccl-tests
