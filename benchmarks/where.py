"""Where the time of `step` goes: the GPU's, by kernel, in each part of one profiled step."""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.compare import describe_machine, train_here
from benchmarks.workloads import SMOLLM2, write_step_workload
from milepost.observe.recorder import Recorder

STEPS, SHOWN_KERNELS = 4, 16


@contextmanager
def profiled(title):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
    times, counts = Counter(), Counter()
    events = [e for e in profiler.profiler.kineto_results.events() if e.device_type() == DeviceType.CUDA]
    last_end_ns = 0
    for event in sorted(events, key=lambda event: event.end_ns()):
        # A kernel that is launched early starts by waiting for the one before it.
        times[event.name()] += (event.end_ns() - max(event.start_ns(), last_end_ns)) / 1e9
        counts[event.name()] += 1
        last_end_ns = event.end_ns()
    print(f"\n{title}: {seconds:.3f} s under the profiler, with {times.total():.3f} s in kernels")
    for name, own_s in times.most_common(SHOWN_KERNELS):
        print(f"{own_s:8.3f} s {counts[name]:6} x {1e6 * own_s / counts[name]:7.1f} us  {name[:70]}")


def profiling_the_last_step(timing=Recorder.timing):
    seen = Counter()

    @contextmanager
    def profiled_timing(recorder, part):
        seen[part] += 1
        with timing(recorder, part), profiled(part) if seen[part] == STEPS else nullcontext():
            yield

    return mock.patch.object(Recorder, "timing", profiled_timing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, profiling_the_last_step():
        overrides = write_step_workload(Path(scratch), arguments.tokenizer, prompts=512)
        run = train_here(*overrides, f"run.dir={scratch}/run", f"run.steps={STEPS}", *arguments.overrides)
        print("", describe_machine(run), sep="\n")


if __name__ == "__main__":
    main()
