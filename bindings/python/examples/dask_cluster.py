"""Runs untrusted scripts on the workers of a Dask cluster, each in a jail.

    python dask_cluster.py DIRECTORY

The cluster here is local and listens only on the loopback. For a real one, install pinfold and this
module on the workers, and pass the scheduler's address to `Client`.
"""

import functools
import sys
from pathlib import Path

from distributed import Client, LocalCluster

import pinfold

SCRIPTS = {
    "square": "echo $((12 * 12)) >result",
    "count": "seq 100 | wc -l >result",
    "trespass": "cat ../../secret >result",
    "symlink": "ln -s ../../secret result",
}


@functools.cache
def get_worker_sandbox(directory: Path) -> pinfold.Sandbox:
    """Returns the sandbox whose journal and spares this worker's tasks share."""
    return pinfold.Sandbox(pinfold.Policy(), journal=directory / "run.jsonl", spares=2)


def run_task(directory: Path, name: str, script: str, policy: pinfold.Policy) -> str:
    """Runs on a worker, which resolves the pickled `policy` against its own filesystem."""
    task_directory = directory / "tasks" / name
    task_directory.mkdir(parents=True, exist_ok=True)
    sandbox = get_worker_sandbox(directory).with_policy(
        policy.merge(pinfold.Policy(cwd=task_directory))
    )
    sandbox.run(script, shell=True, capture_output=True, check=True, timeout=60)
    # The script may have replaced its result with a symlink, so the guard reads it.
    return sandbox.guard().read_text("result").strip()


def main(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "secret").write_text("dummy-secret\n")
    policy = pinfold.Policy(write=["."])
    with (
        LocalCluster(  # type: ignore[no-untyped-call]
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=str(directory),
        ) as cluster,
        Client(cluster) as client,  # type: ignore[no-untyped-call]
    ):
        futures = {
            name: client.submit(run_task, directory, name, script, policy)
            for name, script in SCRIPTS.items()
        }
        for name, future in futures.items():
            try:
                print(f"{name}: {future.result()}")
            except (pinfold.CalledProcessError, pinfold.DeniedError) as error:
                print(f"{name}: {type(error).__name__}")


if __name__ == "__main__":
    # Dask sends a function of `__main__` by value. Workers must import this one, to keep its cache.
    import dask_cluster

    dask_cluster.main(Path(sys.argv[1]).resolve())
