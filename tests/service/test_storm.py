import pytest

from tests.service.processes import until
from tests.service.storm import storm

pytestmark = pytest.mark.slow


def test_no_request_is_lost_under_random_kills(site):
    site.settings["lease_seconds"] = 3
    api = site.start_cluster(apis=2, workers=2).apis[0]
    endings = storm(site, requests=1000, clients=50, kills_of_each=2)
    crashed = endings.pop("urn:hlod:problem:worker-crashed", 0)  # a job can be unlucky three times, and is told so
    assert endings == {"right": 1000 - crashed}
    assert crashed < 4  # the kills of children and workers
    until(lambda: api.metric("hlod_queue_depth", state="running") == 0)
