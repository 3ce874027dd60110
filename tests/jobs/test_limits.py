"""Sizes and counts that take minutes, and some 20 GiB of memory."""

import pytest

pytestmark = pytest.mark.long


# A server holds an unsplit key several times while a push arrives: over TCP, two copies do not fit.
@pytest.mark.parametrize(
    ("scenario", "shm", "replicas"),
    [("huge_split", 1, 2), ("huge_split", 0, 2), ("huge_unsplit", 1, 2), ("huge_unsplit", 0, 1)],
)
def test_tensor_over_4_gib(job, scenario, shm, replicas):
    job.variables |= {"DMLC_NUM_WORKER": 1, "KVSTORE_SHM": shm, "KVSTORE_REPLICAS": replicas}
    # Servers that share a machine could not promise this much.
    job.variables["KVSTORE_SERVER_MEMORY"] = "16G"
    job.start_the_rest(scenario)
    job.assert_succeeds(seconds=600)


def test_memory_is_flat_over_ten_million_calls(job):
    job.start_the_rest("many_small_calls")
    samples = []
    for count in (1, 4):
        job.nodes["worker 0"].await_log("measure", count, seconds=600)
        samples.append({name: node.mebibytes("RssAnon") for name, node in job.nodes.items()})
    job.assert_succeeds(seconds=600)
    # Six million calls lie between the samples: two bytes a call would show.
    for name in job.nodes:
        assert samples[1][name] - samples[0][name] < 6, samples
