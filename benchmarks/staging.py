"""How idle instances are while work waits, in a burst on a 5 ms model, by staging depth."""

import itertools
import os
import time
from pathlib import Path

from benchmarks import report
from benchmarks.clients import open_stream, varied_messages
from benchmarks.repository import SOURCES, add_model, add_python_model, parameter, scratch, tensors
from benchmarks.servers import Server, serve

IDLE = "tritoncore_instance_idle_with_pending_seconds_total"


def install_backend(folder: Path) -> dict[str, str]:
    """Gives the environment in which a server finds sleep_backend.py by its entry point."""
    record = folder / "sleep_backend-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: sleep-backend\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[tritoncore.backends]\nsleep = sleep_backend\n")
    (folder / "sleep_backend.py").symlink_to(SOURCES.absolute() / "sleep_backend.py")
    paths = [str(folder), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def burst(server: Server, model: str, requests: int) -> tuple[float, float]:
    """Gives the seconds that it took, and the instance-seconds spent idle beside pending work."""
    messages = varied_messages(model, requests, shapes=((1, 16),))
    idle, started = server.metric(IDLE, model), time.monotonic()
    with open_stream(server) as stream:
        stream.send(messages)
        stream.read(requests)
    return time.monotonic() - started, server.metric(IDLE, model) - idle


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--instances", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--depths", nargs="+", default=["0", "1", "default", "32"])
    options = parser.parse_args()

    rows = []
    with scratch() as repository, scratch() as plugins:
        explicit = "--model-control-mode=explicit"
        with serve(repository, explicit, environment=install_backend(plugins)) as server:
            kinds = ("in-process", "Python")
            for kind, count, depth in itertools.product(kinds, options.instances, options.depths):
                name = f"{kind}-{count}-{depth}"
                group = f"instance_group {{ kind: KIND_CPU count: {count} }}"
                config = ["max_batch_size: 1 dynamic_batching {}", tensors()]
                if depth != "default":
                    config.append(parameter("tritoncore.staged_batches", depth))
                if kind == "Python":
                    add_python_model(repository, name, "sleep", *config, group=group)
                else:
                    add_model(repository, name, 'backend: "sleep"', group, *config)
                server.call(f"/v2/repository/models/{name}/load", b"{}")
                burst(server, name, 4 * count)
                seconds, idle = burst(server, name, options.requests)
                server.call(f"/v2/repository/models/{name}/unload", b"{}")
                rows.append(
                    {
                        "Instances": f"{count} {kind}",
                        "Staged batches": depth,
                        "Seconds": seconds,
                        "Idle while work waits (%)": 100 * idle / (count * seconds),
                    }
                )
    print(report.table(rows))


if __name__ == "__main__":
    main()
