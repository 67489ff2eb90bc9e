"""Backends as a user would write them, for `--backend tests.plugins:Name`."""

import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, Field, create_model

from rgat_bench import Backend, Capabilities, InputError
from rgat_bench.backends.fused.backend import create
from rgat_bench.harness import monitors
from rgat_bench.records.progress import log


class Echo(Backend):
    """Answers with the paper's id, and writes each batch to batches.txt."""

    def __init__(self, workload):
        self.calls = 0

    def predict(self, seeds):
        self.calls += 1
        with Path("batches.txt").open("a") as file:
            print(*seeds, file=file)
        return seeds


class Sleepy(Echo):
    def predict(self, seeds):
        time.sleep(0.01)
        return super().predict(seeds)


class Overlapping(Sleepy):
    concurrency = 4


class SpeedsUp(Echo):
    """Is nearly twice as fast each time that a run is announced."""

    speed_up = 1.9

    def __init__(self, workload):
        self.seconds_a_sample = 0.0005
        log.addFilter(self.overhear)

    def overhear(self, record):
        if "the run" in record.getMessage().lower():
            self.seconds_a_sample /= self.speed_up
        return True

    def predict(self, seeds):
        time.sleep(self.seconds_a_sample * len(seeds))
        return seeds


class SpeedsUpALittle(SpeedsUp):
    speed_up = 1.35


class _Misbehaves(Echo):
    """Behaves through the warm-up, and then not."""

    def predict(self, seeds):
        return super().predict(seeds) if self.calls < 25 else self.misbehave(seeds)


class Raises(_Misbehaves):
    def misbehave(self, seeds):
        raise ValueError("the accelerator [bold]caught fire")


class RaisesOnAnotherThread(Raises):
    concurrency = 3


class IsKilled(_Misbehaves):
    def misbehave(self, seeds):
        os.kill(os.getpid(), signal.SIGKILL)


class AnswersTooFew(_Misbehaves):
    def misbehave(self, seeds):
        return seeds[1:]


class Overflows(_Misbehaves):
    def misbehave(self, seeds):
        return np.full((len(seeds), 2983), np.nan, np.float32)


class Hangs(_Misbehaves):
    def misbehave(self, seeds):
        Path(f"hung-{os.getpid()}").touch()
        time.sleep(600)


class StallsOnce(_Misbehaves):
    def __init__(self, workload):
        super().__init__(workload)
        monitors._MIN_WARNING_SECONDS = 1

    def misbehave(self, seeds):
        self.calls = -999
        time.sleep(3)
        return seeds


class SlowOverEachSample(Echo):
    def predict(self, seeds):
        time.sleep(0.0005 * len(seeds))
        return super().predict(seeds)


class AnswersBooleans(Echo):
    def predict(self, seeds):
        return seeds > 9


class HasOneInfiniteLogit(Echo):
    def predict(self, seeds):
        return np.tile([np.inf, *range(2982)], (len(seeds), 1))


class MasksClasses(Echo):
    def predict(self, seeds):
        return np.tile([0.0, 1.0, *[-np.inf] * 2981], (len(seeds), 1))


class WantsManyThreads(Echo):
    concurrency = 1025


class Numerate(Echo):
    def describe(self):
        return {"lanes": 4}


class FailsToDescribe(Echo):
    def describe(self):
        raise ValueError("nothing to say")


class Steady(Backend):
    """Takes as long over any batch, however busy the machine is."""

    def __init__(self, workload):
        pass

    def predict(self, seeds):
        time.sleep(0.1)
        return seeds % 4


class SteadyUnlessRepeated(Steady):
    def predict(self, seeds):
        return super().predict(seeds) if len(set(seeds)) > 1 else seeds % 4


class DisturbedAtFirst(Steady):
    """Half as fast in the first run that it makes in a folder."""

    def __init__(self, workload):
        self.is_disturbed = not Path("disturbed").exists()
        Path("disturbed").touch()

    def predict(self, seeds):
        time.sleep(0.1 * self.is_disturbed)
        return super().predict(seeds)


class Caches(Steady):
    def predict(self, seeds):
        time.sleep(0.005 * len(set(seeds)))
        return seeds % 4


class CutsCornersUnderLoad(Backend):
    """Computes as many answers as an accuracy run of `small` needs, and then guesses."""

    def __init__(self, workload):
        self.honest, self.answered = create(workload), 0

    def predict(self, seeds):
        self.answered += len(seeds)
        return self.honest.predict(seeds) if self.answered < 700 else np.zeros_like(seeds)


class StopsOnRequest(Steady):
    """Fails in the run that logs into TEST01's folder, while a file named stop exists."""

    def predict(self, seeds):
        if Path("stop").exists() and list(Path().glob("**/TEST01/**/step.audit")):
            raise RuntimeError("stopped")
        return seeds % 4


class Declared(Backend):
    """Answers with the class that its option names."""

    class Options(BaseModel):
        answer: int = Field(0, ge=0, description="the class to answer with")
        loud: bool = False

    capabilities = Capabilities(dtypes=["fp32", "bf16"], options=Options)

    def __init__(self, workload):
        self.options = workload.options

    def predict(self, seeds):
        return np.full(len(seeds), self.options["answer"])

    def describe(self):
        return self.options


class TakesThreads(Declared):
    capabilities = Capabilities(options=create_model("Options", threads=(int, 1)))


class DiffersByDevice(Declared):
    capabilities = Declared.capabilities, Capabilities(devices=["cuda"])


class HasAnAlias(Declared):
    capabilities = Capabilities(options=create_model("Options", n=(int, Field(1, alias="m"))))


class RequiresItsFormat(Echo):
    """Was written before there were capabilities, and has an attribute of that name."""

    capabilities = ("fast", "small")

    def __init__(self, workload):
        workload.require("mine", dtype=["int8"])

    def predict(self, seeds):
        return seeds % 4


class Plain(Backend):
    """Computes the reference model. Each subclass departs from it in one way."""

    def __init__(self, workload):
        self.work = workload

    def predict(self, seeds):
        return self.infer(self.work.sampler.sample(seeds))

    @torch.no_grad()
    def infer(self, subgraph):
        rows = {
            kind: self.rows(kind, torch.from_numpy(ids)) for kind, ids in subgraph.nodes.items()
        }
        return self.work.model(subgraph, rows, self.work.sampler.seed_type)

    def rows(self, kind, ids):
        return self.work.features[kind].read(ids)


class IgnoresConferences(Plain):
    def rows(self, kind, ids):
        return super().rows(kind, ids) * (kind != "conference")


class WrongWhenAlone(Plain):
    def predict(self, seeds):
        return super().predict(seeds).roll(int(len(seeds) == 1), dims=1)


class WrongForRepeats(Plain):
    def predict(self, seeds):
        logits, firsts = super().predict(seeds), np.unique(seeds, return_index=True)[1]
        return torch.zeros_like(logits).index_copy(0, torch.tensor(firsts), logits[firsts])


class GivesClasses(Plain):
    def predict(self, seeds):
        return super().predict(seeds).argmax(1).numpy()


class GivesZeros(Plain):
    def predict(self, seeds):
        return np.zeros_like(seeds)


class SplitsBatches(Plain):
    def predict(self, seeds):
        return torch.cat([Plain.predict(self, seeds[n : n + 7]) for n in range(0, len(seeds), 7)])


class SamplesForItself(Plain):
    def predict(self, seeds):
        return self.infer(replace(self.work.sampler, seed=987).sample(seeds))


class SamplesForItselfAndIgnoresConferences(SamplesForItself, IgnoresConferences):
    pass


class DrawsTooFew(Plain):
    def predict(self, seeds):
        return self.infer(replace(self.work.sampler, fanouts=(12, 10, 5)).sample(seeds))


class SamplesForItselfAndGivesClasses(GivesClasses, SamplesForItself):
    pass


class ErasesAuthors(Plain):
    def __init__(self, workload):
        super().__init__(workload)
        authors = workload.features["author"]
        workload.features["author"] = replace(authors, rows=torch.zeros_like(authors.rows))


class ReusesItsBuffer(Plain):
    concurrency, buffer = 2, torch.zeros(1024, 2983)

    def predict(self, seeds):
        return self.buffer[: len(seeds)].copy_(super().predict(seeds))


class Timed(Backend):
    """Takes a known time over each batch, of which a tenth is in a stopwatch."""

    capabilities = Capabilities(options=create_model("Options", seconds=(float, 0.1)))

    def __init__(self, workload):
        self.work = workload

    def predict(self, seeds):
        end = time.perf_counter() + (seconds := self.work.options["seconds"])
        with self.work.stopwatch("sample"):
            time.sleep(seconds / 20)
            with self.work.stopwatch("draw"):
                time.sleep(seconds / 20)
        time.sleep(max(0, end - time.perf_counter()))
        return np.zeros_like(seeds)


class CountsItsThreads(Overlapping):
    def __init__(self, workload):
        super().__init__(workload)
        self.threads = set()

    def predict(self, seeds):
        self.threads.add(threading.current_thread())
        return super().predict(seeds) % 4

    def describe(self):
        return {"threads": len(self.threads)}


class NotesWhoReads(Echo):
    """Writes to `readers.txt` whether the thread that predicted also read the answer."""

    def predict(self, seeds):
        predicting = threading.get_ident()

        class Answer(torch.Tensor):
            def cpu(self):
                with Path("readers.txt").open("a") as file:
                    print(threading.get_ident() == predicting, file=file)
                return self.as_subclass(torch.Tensor)

        return torch.from_numpy(seeds % 4).as_subclass(Answer)


def interpreted(workload):
    """The GPU's backend in Triton's interpreter, with `CARD_BYTES` of memory for each worker."""
    from rgat_bench.backends.fused.cuda.backend import FusedCudaBackend

    backend = FusedCudaBackend(replace(workload, gpu_memory=int(os.environ["CARD_BYTES"])))
    backend.concurrency = 1  # the interpreter keeps its program's position in a global
    return backend


interpreted.peer_devices = ["cpu"]


class RefusesThirteen(Plain):
    def predict(self, seeds):
        if 13 in seeds:
            raise InputError("this batch needs too much memory")
        return super().predict(seeds)


class Switched(Plain):
    class Options(BaseModel):
        is_on: bool = True
        is_off: bool = False

    capabilities = Capabilities(devices=["cpu"], dtypes=["fp32"], options=Options)
