"""Many jails leave nothing behind."""

import gc
from concurrent.futures import ThreadPoolExecutor

from pinfold import PIPE, Policy, Sandbox
from support import ARMS, list_children, list_descriptors


def run_jails(jail_count: int) -> None:
    policy = Policy(read=["."])
    sandboxes = [*(Sandbox(policy, arm=arm) for arm in ARMS), Sandbox(policy, spares=4)]

    def run_jail(index: int) -> bytes:
        sandbox, data = sandboxes[index % len(sandboxes)], b"%d" % index
        if index % 5:
            return sandbox.run("cat", input=data, capture_output=True, check=True).stdout
        return sandbox.Popen("cat", stdin=PIPE, stdout=PIPE).communicate(data)[0]

    with ThreadPoolExecutor(16) as executor:
        outputs = list(executor.map(run_jail, range(jail_count)))
    assert outputs == [b"%d" % index for index in range(jail_count)]


def test_2000_jails_on_16_threads_leave_no_descriptor_or_child() -> None:
    # A process pins its own executable and bwrap once, at its first dispatch.
    Sandbox(Policy(read=["."])).run("true")
    gc.collect()
    descriptors, children = list_descriptors(), list_children()
    run_jails(2000)
    assert (list_descriptors(), list_children()) == (descriptors, children)
