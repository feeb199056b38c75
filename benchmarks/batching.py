"""The mean batch when inputs have several lengths, on a model that takes 5 ms for each batch.

Each varied request is one row, of a length drawn evenly. The model's limit is 32 rows.
"""

from benchmarks import report
from benchmarks.repository import BATCHING, add_python_model, scratch, tensors
from benchmarks.servers import serve
from benchmarks.varied import Varied


def main() -> None:
    parser = report.parser(__doc__, seconds=3)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 2, 8, 100], help="how many")
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()

    rows = []
    with scratch() as repository:
        add_python_model(repository, "sleep", "sleep", BATCHING, tensors("-1"))
        with serve(repository) as server:
            for count in options.lengths:
                shapes = tuple((1, 16 + extra) for extra in range(count))
                load = Varied("sleep", "http", options.clients, shapes)
                before = server.statistics("sleep")
                found = load.measure(server, options.seconds)
                after = server.statistics("sleep")
                served, batches = (
                    after[key] - before[key] for key in ("inference_count", "execution_count")
                )
                rows.append(
                    {
                        "Lengths": count,
                        "Mean batch": served / batches,
                        "Requests/s": found.per_second,
                        "p50 (ms)": found.p50_us / 1000,
                        "p99 (ms)": found.p99_us / 1000,
                    }
                )
    print(report.table(rows))


if __name__ == "__main__":
    main()
