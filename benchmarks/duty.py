"""The share of time for which one TensorRT instance keeps a kernel running, on the stand-in driver.

Each upload, kernel and download takes 1 ms there, on an engine of its own. It needs no GPU, and
shows what the server and the host add, not what a card does.
"""

import statistics
from pathlib import Path

from benchmarks import report
from benchmarks.bystanders import small_requests
from benchmarks.repository import BATCHING, add_model, add_python_model, scratch, tensors
from benchmarks.servers import serve
from benchmarks.varied import Varied
from tests.tensorrt_backend.plans import driver_with_tensorrt, plan

KERNELS = "timed 1 "


def kernel_share(log: Path) -> float:
    """Of the middle four fifths of the kernels in the driver's log."""
    lines = [line for line in log.read_text().splitlines() if line.startswith(KERNELS)]
    spans = [list(map(int, line.split()[2:])) for line in lines]
    spans = spans[len(spans) // 10 : -len(spans) // 10]
    return sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])


def main() -> None:
    parser = report.parser(__doc__, seconds=2, rounds=5)
    parser.add_argument("--others", type=int, nargs="+", default=[0, 4, 64], help="in flight")
    options = parser.parse_args()
    with scratch() as folder:
        driver = driver_with_tensorrt(folder, STANDIN_STAGE_US="1000")
        log, models = Path(driver.env["STANDIN_LOG"]), folder / "models"
        config = 'backend: "tensorrt" max_batch_size: 4 instance_group { gpus: 0 }'
        content = plan("same", shape=(-1, 16)).replace('"X"', '"x"').replace('"Y"', '"y"')
        (add_model(models, "plan", config) / "model.plan").write_text(content)
        add_python_model(models, "other", "identity", BATCHING, tensors())
        load = Varied("plan", concurrency=64, pool_size=4096)
        found: dict[int, list[tuple[float, float]]] = {count: [] for count in options.others}
        with serve(models, environment=driver.env) as server:
            load.send(server, 200)
            for _ in range(options.rounds):
                for count, rounds in found.items():
                    with small_requests(server, "other", count) as rate:
                        log.write_text("")
                        load.measure(server, options.seconds)
                        rounds.append((kernel_share(log), rate()))
    rows = [
        {
            "Other requests in flight": count,
            "Their rate (/s)": round(statistics.median(rate for _, rate in rounds)),
            "Kernel running": f"{statistics.median(share for share, _ in rounds):.0%}",
        }
        for count, rounds in found.items()
    ]
    print(report.machine(), report.table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
