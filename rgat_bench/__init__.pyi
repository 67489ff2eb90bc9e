from .backends.base import Backend as Backend
from .backends.base import Workload as Workload
from .backends.capabilities import Capabilities as Capabilities
from .datasets.igbh.reader import IGBH as IGBH
from .errors import InputError as InputError
from .errors import RunError as RunError
from .padding.collater import FixedSizeCollater as FixedSizeCollater
from .padding.collater import combine as combine
from .padding.loader import FixedSizeNeighbourLoader as FixedSizeNeighbourLoader
from .padding.packing import StreamPackingSampler as StreamPackingSampler
from .padding.size import FixedSize as FixedSize
from .tools.accuracy import accuracy as accuracy
from .tools.bench import bench as bench
from .tools.check import check as check
from .tools.compliance import compliance as compliance
from .tools.doctor import doctor as doctor
from .tools.download import download as download
from .tools.generate import generate as generate
from .tools.prepare import prepare as prepare
from .tools.report import report as report
from .tools.run import run as run
from .tools.split import split as split
from .tools.store import store as store
from .tools.submit import submit as submit
from .tools.train import train as train
from .tools.tune import tune as tune

__version__: str
